"""The routes that the page calls. FastAPI validates each request, and runs its handler on a thread."""

import mimetypes
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.background import BackgroundTask

from cascade_hqp.data.formats.project import BoxXyxy
from cascade_hqp.io.file_names import escape_file_name
from cascade_hqp.teach import preview, schemas, views
from cascade_hqp.teach.classes import ClassState
from cascade_hqp.teach.downloads import Downloads
from cascade_hqp.teach.edits import Edit
from cascade_hqp.teach.finishing import FinishJobs
from cascade_hqp.teach.service import SuggestionService
from cascade_hqp.teach.sources import Source
from cascade_hqp.teach.status import StatusView
from cascade_hqp.teach.store import Store
from cascade_hqp.web.application import create_application

MAX_REQUEST_BYTES = 64 * 2**20  # An uploaded image is the largest body.

_STATIC_DIRECTORY = Path(__file__).with_name("static")


@dataclass(frozen=True)
class _Context:
    store: Store
    service: SuggestionService
    status_view: StatusView
    downloads: Downloads
    jobs: FinishJobs


def create_app(
    service: SuggestionService, source: Source, downloads: Downloads, jobs: FinishJobs, token: str
) -> FastAPI:
    app = create_application(token=token, max_body_bytes=MAX_REQUEST_BYTES, public_prefixes=("/static/",))
    app.state.context = _Context(service.store, service, StatusView(service, source, jobs), downloads, jobs)
    app.include_router(_router)
    mimetypes.add_type("text/javascript", ".js")  # Windows may report text/plain, which browsers do not run.
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    return app


async def _provide_context(request: Request) -> AsyncIterator[_Context]:
    """Yield the application's context, and wake the workers after a request that may have changed it."""
    context = request.app.state.context
    yield context
    if request.method != "GET":
        context.service.workers.wake_all()


Context = Annotated[_Context, Depends(_provide_context)]


async def _validate_image_id(image_id: str, context: Context) -> str:
    if image_id not in context.store.images:
        raise HTTPException(404, "The project has no such image.")
    return image_id


ImageId = Annotated[str, Depends(_validate_image_id)]

_router = APIRouter()


@_router.get("/")
def get_page() -> Response:
    return FileResponse(_STATIC_DIRECTORY / "index.html")


@_router.get("/api/status")
def get_status(context: Context) -> dict[str, Any]:
    return context.status_view.build_status()


@_router.get("/api/first")
def get_first_image_id(context: Context) -> str | None:
    return context.service.selector.select_next_image(None)


@_router.get("/api/images")
def get_gallery(query: Annotated[schemas.GalleryQuery, Query()], context: Context) -> dict[str, Any]:
    return views.build_gallery_view(context.service, query)


@_router.get("/api/images/{image_id}")
def get_image_view(image_id: ImageId, context: Context) -> dict[str, Any]:
    return views.build_image_view(context.service, image_id)


@_router.get("/api/images/{image_id}/image")
def get_image_file(image_id: ImageId, context: Context, size: schemas.RenderSize = "screen") -> Response:
    content = views.render_image(context.store, image_id, size)
    return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})


@_router.post("/api/images/{image_id}/focus")
def focus_image(image_id: ImageId, body: schemas.FocusRequest, context: Context) -> None:
    context.service.selector.set_focus(image_id, body.window)


@_router.post("/api/images/{image_id}/suggest")
def refresh_suggestions(image_id: ImageId, context: Context) -> dict[str, Any]:
    context.service.workers.run_step("Suggesting", lambda: context.service.update_detections(image_id))
    return views.build_image_view(context.service, image_id)


@_router.post("/api/images/{image_id}/click")
def find_boxes_at_point(image_id: ImageId, body: schemas.ClickRequest, context: Context) -> list[BoxXyxy]:
    return context.service.predictor.find_boxes_at_point(image_id, body.x, body.y, body.window)


@_router.post("/api/images/{image_id}/edits")
def edit_image(image_id: ImageId, body: Edit, context: Context) -> dict[str, Any]:
    context.store.edit_image(image_id, body)
    return views.build_image_view(context.service, image_id)


@_router.post("/api/classes")
def add_class(body: schemas.AddClassRequest, context: Context) -> int:
    return context.store.add_class(body.name)


@_router.put("/api/classes/{class_id}")
def change_class(class_id: int, body: schemas.ChangeClassRequest, context: Context) -> None:
    requested = ClassState(name=body.name, merged_into=body.merged_into, removed=body.removed)
    context.store.change_class(class_id, requested, body.previous)


@_router.post("/api/auto-labeling")
def start_auto_labeling(body: schemas.AutoLabelRequest, context: Context) -> None:
    service = context.service
    model = service.update_checkpoint()
    service.auto_labeler.start_job(model, body.confidence, service.selector.queue.nesting_classes)


@_router.delete("/api/auto-labeling")
def cancel_auto_labeling(context: Context) -> None:
    context.service.auto_labeler.cancel_job()


@_router.post("/api/downloads")
def create_download(body: schemas.DownloadRequest, context: Context) -> str:
    return context.downloads.create_archive(body.kind, include_model_labels=body.include_model_labels)


@_router.get("/api/downloads/{key}")
def get_download(key: str, context: Context) -> Response:
    archive = context.downloads.get_archive(key)
    if archive is None:
        raise HTTPException(404, "This download has been fetched or has expired. Request it again.")
    cleanup = BackgroundTask(context.downloads.delete_archive, key)
    return FileResponse(archive.path, filename=escape_file_name(archive.file_name), background=cleanup)


@_router.post("/api/jobs/training")
def start_training(body: schemas.TrainingJobRequest, context: Context) -> None:
    context.jobs.start_training(body.preset)


@_router.post("/api/jobs/video")
def start_video_labeling(body: schemas.AutoLabelRequest, context: Context) -> None:
    context.jobs.start_video_labeling(body.confidence)


@_router.delete("/api/jobs")
def cancel_job(context: Context) -> None:
    context.jobs.runner.cancel_job()


@_router.get("/api/exports/{result_name}")
def get_export_file(result_name: str, file: str, context: Context) -> Response:
    path = context.jobs.runner.find_file(result_name, file)
    if path is None:
        raise HTTPException(404, "The project no longer has this file.")
    file_name = f"{context.store.directory.resolve().name}-{result_name}-{path.name}"
    return FileResponse(path, filename=escape_file_name(file_name))


@_router.post("/api/preview")
def preview_image(context: Context, content: Annotated[bytes, Body()] = b"") -> dict[str, Any]:
    return preview.build_preview(context.service, content)
