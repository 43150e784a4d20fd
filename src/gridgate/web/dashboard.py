"""The dashboard's routes."""

from typing import Annotated, Literal

from litestar import Controller, Response, get, post
from litestar.datastructures import Cookie
from litestar.params import FromPath, FromQuery, QueryParameter, URLEncodedBody
from litestar.response import Redirect
from msgspec import Struct

from gridgate.errors import Conflict, Forbidden
from gridgate.model.states import JobState, SubjobState
from gridgate.model.views import JobView, SubjobView
from gridgate.service.interface import Service
from gridgate.web.authentication import (
    COOKIE_NAME,
    AnyRequest,
    CallerService,
    authenticate_connection,
    check_same_origin,
    require_login,
)
from gridgate.web.pages import render_page

_TABLE_ROW_COUNT = 25
_ENDED_JOB_COUNT = 10
_JOBS_PAGE_SIZE = 50
_MAX_OUTPUT_BYTES = 64 << 10
_STATES_LISTED_FIRST = (
    SubjobState.ERROR,
    SubjobState.UNKNOWN,
    SubjobState.RUNNING,
    SubjobState.WARNING,
    SubjobState.CANCEL,
)
_NO_RERUN_REASONS = frozendict(
    monitor="It may still be running.",
    watch_live="A `run` or `rerun` command is waiting on it.",
    report="It finished, and no subjob is marked.",
    nothing_marked="No subjob is marked.",
)


class _FormFields(Struct):
    secret: str = ""
    """The CSRF token."""
    token: str = ""
    action: Literal["cancel", "hold", "release", "rerun"] | None = None


Form = URLEncodedBody[_FormFields]


def _read_output_prefix(service: Service, job_id: int, task: int | None, index: int | None) -> tuple[str | None, bool]:
    """Return the start of the output, or None if the caller may not read it, and whether it is truncated."""
    try:
        page = service.output(job_id, 0, index, task)
    except Forbidden:
        return None, False
    data = b"".join(chunk.data for chunk in page.chunks)
    is_truncated = len(data) > _MAX_OUTPUT_BYTES or (page.more and bool(data))
    return data[:_MAX_OUTPUT_BYTES].decode(errors="replace"), is_truncated


def _select_subjobs(service: Service, job: JobView) -> list[SubjobView]:
    """Return the subjobs for the job's page, failed and running ones first."""
    selected: dict[int, SubjobView] = {}
    states = [state for state in _STATES_LISTED_FIRST if state in job.subjobs]
    for state in (*states, None):
        if free_row_count := _TABLE_ROW_COUNT - len(selected):
            selected |= {subjob.ordinal: subjob for subjob in service.subjobs(job.id, state, limit=free_row_count)}
    return list(selected.values())


class Dashboard(Controller):
    guards = (require_login,)

    @get("/", sync_to_thread=True)
    def show_queue(self, request: AnyRequest, service: CallerService) -> Response[str]:
        waiting = [
            *service.front_of_queue(_TABLE_ROW_COUNT),
            *service.list_jobs([JobState.SUBMITTED, JobState.QUEUED], limit=_TABLE_ROW_COUNT),
        ]
        waiting_by_id = {job.id: job for job in waiting}
        return render_page(
            request,
            "queue",
            status=service.status(),
            running=service.list_jobs([JobState.RUNNING, JobState.CANCELING], limit=_TABLE_ROW_COUNT),
            waiting=sorted(waiting_by_id.values(), key=lambda job: (-job.priority, job.id)),
            ended=service.list_jobs([state for state in JobState if state.ended], limit=_ENDED_JOB_COUNT),
        )

    @get("/jobs", sync_to_thread=True)
    def show_jobs(
        self,
        request: AnyRequest,
        service: CallerService,
        selected_state: Annotated[JobState | None, QueryParameter(name="state")] = None,
        before: FromQuery[int | None] = None,
    ) -> Response[str]:
        jobs = service.list_jobs([selected_state] if selected_state else [], before=before, limit=_JOBS_PAGE_SIZE)
        has_more = len(jobs) == _JOBS_PAGE_SIZE
        return render_page(
            request, "jobs", jobs=jobs, selected_state=selected_state, states=list(JobState), has_more=has_more
        )

    @get("/jobs/{job:str}", sync_to_thread=True)
    def show_job(
        self,
        request: AnyRequest,
        service: CallerService,
        job: FromPath[str],
        task: FromQuery[int | None] = None,
        index: FromQuery[int | None] = None,
    ) -> Response[str]:
        view = service.show(service.find(job))
        output, is_truncated = _read_output_prefix(service, view.id, task, index)
        return render_page(
            request,
            "job",
            job=view,
            causes=service.why(view.id),
            history=service.history(view.id),
            subjobs=_select_subjobs(service, view),
            output=output,
            is_truncated=is_truncated,
            index=index,
        )

    @post("/jobs/{job:str}", sync_to_thread=True)
    def apply_action(self, request: AnyRequest, service: CallerService, job: FromPath[str], data: Form) -> Redirect:
        check_same_origin(request, data.secret)
        job_id = service.find(job)
        match data.action:
            case "cancel":
                service.cancel(job_id)
            case "hold":
                service.hold(job_id)
            case "release":
                service.release(job_id)
            case "rerun":
                action = service.check_rerun(job_id, waiter=None).action
                if action != "rerun":
                    raise Conflict(f"Job {job_id} was not rerun. {_NO_RERUN_REASONS[action]}")
        return Redirect(f"/jobs/{job_id}", status_code=303)

    @get("/nodes", sync_to_thread=True)
    def show_nodes(self, request: AnyRequest, service: CallerService) -> Response[str]:
        return render_page(request, "nodes", nodes=service.nodes(), usage=service.usage())

    @get("/filters", sync_to_thread=True)
    def show_filters(self, request: AnyRequest, service: CallerService) -> Response[str]:
        return render_page(request, "filters", filters=service.filters(), templates=service.templates())

    @post("/logout")
    async def log_out(self, request: AnyRequest, data: Form) -> Redirect:
        check_same_origin(request, data.secret)
        return Redirect("/", status_code=303, cookies=[Cookie(COOKIE_NAME, value="", max_age=0)])


@post("/login")
async def log_in(request: AnyRequest, data: Form) -> Redirect:
    check_same_origin(request)
    token = data.token.strip()
    await authenticate_connection(request, token)
    cookie = Cookie(COOKIE_NAME, value=token, httponly=True, samesite="strict", secure=request.url.scheme == "https")
    return Redirect("/", status_code=303, cookies=[cookie])
