"""The routes that Label Studio calls. It shows only an error's status code, so each cause is also logged."""

import asyncio
import logging
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import Any

from fastapi import APIRouter, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException

from cascade_hqp.core.errors import InputError
from cascade_hqp.serve.label_studio.client import LabelStudioClient
from cascade_hqp.serve.label_studio.config import BoxControl, parse_box_controls
from cascade_hqp.serve.label_studio.regions import format_regions
from cascade_hqp.serve.service import DetectionService
from cascade_hqp.web.bodies import read_request_body

logger = logging.getLogger(__name__)


class _Task(BaseModel):
    id: int | None = None
    data: dict[str, Any]


class _SetupRequest(BaseModel):
    """The request's `hostname` is ignored: only `--label-studio` decides where images are downloaded from."""

    label_config: str = Field(alias="schema")


class _PredictRequest(BaseModel):
    tasks: list[_Task]
    label_config: str


class _WebhookRequest(BaseModel):
    action: str | None = None


def create_router(service: DetectionService, label_studio_url: str) -> APIRouter:
    backend = _Backend(service, label_studio_url)
    router = APIRouter()
    router.add_api_route("/setup", backend.set_up_project, methods=["POST"])
    router.add_api_route("/predict", backend.predict_tasks, methods=["POST"])
    router.add_api_route("/webhook", backend.handle_webhook, methods=["POST"])
    router.add_api_route("/versions", backend.get_versions, methods=["GET"])
    return router


class _Backend:
    """Keeps no state for a project: each request carries the labelling configuration."""

    def __init__(self, service: DetectionService, label_studio_url: str) -> None:
        settings = service.settings
        self._service = service
        self._client = LabelStudioClient(
            label_studio_url, settings.label_studio_api_key, settings.max_body_bytes
        )
        self._downloaded_images = asyncio.Semaphore(service.prefetch_size)

    async def set_up_project(self, request: Request) -> dict[str, str]:
        with _log_errors(), self._service.admit_request():
            body = await self._parse_body(request, _SetupRequest)
            parse_box_controls(body.label_config, self._service.detector.class_names)
        return {"model_version": self._service.model_version}

    async def predict_tasks(self, request: Request) -> dict[str, Any]:
        """Return a prediction for each task, or an error if every task failed.

        A failed task gets an empty list of predictions, so Label Studio stores nothing and can ask again.
        """
        outcomes: list[dict[str, Any] | Exception] = []
        with _log_errors(), self._service.admit_request():
            body = await self._parse_body(request, _PredictRequest)
            controls = parse_box_controls(body.label_config, self._service.detector.class_names)
            for tasks in batched(body.tasks, self._service.prefetch_size):
                if await request.is_disconnected():
                    raise InputError(
                        f"Label Studio disconnected after {len(outcomes)} of {len(body.tasks)} tasks. "
                        "Select fewer tasks, or raise ML_TIMEOUT_PREDICT in its environment."
                    )
                outcomes += await asyncio.gather(*(self._try_task(task, controls) for task in tasks))
        errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        if errors and len(errors) == len(outcomes):
            raise errors[0]
        return {"results": [[] if isinstance(outcome, Exception) else outcome for outcome in outcomes]}

    async def handle_webhook(self, request: Request) -> dict[str, str]:
        """Acknowledge project events, for which Label Studio registers every backend."""
        with _log_errors(), self._service.admit_request():
            body = await self._parse_body(request, _WebhookRequest)
            if body.action == "START_TRAINING":
                raise InputError("The server does not train. Export the project and run `cascade-hqp train`.")
        return {"status": "ok"}

    async def get_versions(self) -> dict[str, list[str]]:
        return {"versions": [self._service.model_version]}

    async def _parse_body[Body: BaseModel](self, request: Request, body_type: type[Body]) -> Body:
        content = await read_request_body(request, self._service.settings.max_body_bytes)
        try:
            return body_type.model_validate_json(content)
        except ValidationError as error:
            first_error = error.errors(include_input=False)[0]  # The input may contain an access token.
            raise RequestValidationError([{**first_error, "loc": ("body", *first_error["loc"])}]) from None

    async def _try_task(self, task: _Task, controls: Sequence[BoxControl]) -> dict[str, Any] | Exception:
        """Return the task's prediction, or log and return its error without the frames that hold its image."""
        try:
            return await self._predict_task(task, controls)
        except HTTPException as error:
            status_code, cause = error.status_code, error.detail
        except InputError as error:
            status_code, cause = 400, str(error)
        except Exception as error:
            status_code, cause = 500, f"{type(error).__name__}: {error}"
        message = f"Task {task.id}: {cause}"
        logger.warning(message)
        return HTTPException(status_code, message)

    async def _predict_task(self, task: _Task, controls: Sequence[BoxControl]) -> dict[str, Any]:
        controls_by_image: dict[tuple[str, str], list[BoxControl]] = defaultdict(list)
        for control in controls:
            controls_by_image[control.image_name, control.data_key].append(control)
        entries = []
        for (_, data_key), image_controls in controls_by_image.items():
            reference = task.data.get(data_key)
            if not isinstance(reference, str) or not reference:
                raise InputError(f"data[{data_key!r}] must be an image's URL.")
            async with self._downloaded_images:
                content = await self._client.download_image(reference, task.id)
                entries += format_regions(await self._service.detect_objects(content), image_controls)
        score = statistics.fmean(entry["score"] for entry in entries) if entries else 0.0
        return {"model_version": self._service.model_version, "score": score, "result": entries}


@contextmanager
def _log_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, HTTPException) as error:
        logger.warning("Label Studio's request failed: %s", error)
        raise
