"""The operations of the producer API. Each is declared once, and serves the direct client and HTTP alike.

    Service method -> Service.call (validates) -> DirectService -> dispatcher (authorizes) -> handler -> store
                                               -> HttpService -> web.api -> Service.call on a DirectService

To add an operation, declare it in `operations`, write its handler in `job_handlers` or `cluster_handlers`, and add a
method to `interface.Service`. The HTTP client, the route and the OpenAPI document follow from the declaration.
"""
