"""The routes of `cascade-hqp serve`."""

import logging
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse, Response

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector import Prediction
from cascade_hqp.serve.service import DetectionService
from cascade_hqp.web.application import create_application
from cascade_hqp.web.bodies import DrainBodyMiddleware, read_request_body

logger = logging.getLogger(__name__)

_BOX_KEYS = ("xmin", "ymin", "xmax", "ymax")
_USAGE = "Send an image file's bytes as the body, as in: curl --data-binary @photo.jpg"


def create_app(service: DetectionService) -> FastAPI:
    settings = service.settings
    app = create_application(token=settings.token, token_location="header", max_body_bytes=None)
    app.add_middleware(DrainBodyMiddleware)

    @app.get("/")
    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        threshold = service.detector.score_threshold if settings.threshold is None else settings.threshold
        return {
            "status": "UP",
            "model_version": service.model_version,
            "labels": service.detector.class_names,
            "threshold": threshold,
        }

    @app.post("/detect")
    async def detect_objects(
        request: Request, threshold: Annotated[float | None, Query(ge=0, le=1)] = None
    ) -> Response:
        content_type = request.headers.get("content-type", "").partition(";")[0].lower()
        if content_type in ("multipart/form-data", "application/json"):
            raise HTTPException(415, f"Content-Type {content_type} is not supported. {_USAGE}")
        with service.admit_request():
            content = await read_request_body(request, settings.max_body_bytes)
            if not content:
                raise InputError(f"The body is empty. {_USAGE}")
            prediction = await service.detect_objects(content, threshold)
        return JSONResponse(format_pipeline_output(prediction))

    _add_label_studio_routes(app, service)
    return app


def format_pipeline_output(prediction: Prediction) -> list[dict[str, Any]]:
    """Return what Transformers' object-detection pipeline does, which truncates coordinates to integers."""
    arrays = prediction.arrays
    rows = zip(arrays.scores.tolist(), prediction.names, arrays.boxes_xyxy.tolist(), strict=True)
    return [
        {"score": score, "label": name, "box": dict(zip(_BOX_KEYS, map(int, box_xyxy), strict=True))}
        for score, name, box_xyxy in rows
    ]


def _add_label_studio_routes(app: FastAPI, service: DetectionService) -> None:
    if service.settings.label_studio_url is not None:
        # Imported here, since class matching loads `datasets`, which takes seconds.
        from cascade_hqp.serve.label_studio.backend import create_router

        app.include_router(create_router(service, service.settings.label_studio_url))
        return

    @app.post("/setup")
    @app.post("/predict")
    async def reject_label_studio_request() -> None:
        message = (
            "To connect Label Studio, restart the server with --label-studio and Label Studio's address."
        )
        logger.warning(message)  # Label Studio shows only the status code.
        raise InputError(message)
