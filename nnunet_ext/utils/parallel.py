"""Processing cases in a thread pool, with one error that names every invalid case."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

from nnunet_ext.utils.cpu_count import get_cpu_count
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.progress import track_progress


def resolve_thread_count(requested: int | None = None, max_count: int = 4) -> int:
    """Return the number of cases to process at a time: by default one per available core, up to ``max_count``."""
    if requested is not None and requested < 1:
        raise UserError(f"threads (-np) is {requested}, expected 1 or more.")
    return requested or min(max_count, get_cpu_count())


def map_cases[Case, Result](
    function: Callable[[Case], Result],
    cases: Collection[Case],
    description: str,
    thread_count: int,
    error_footer: str | None = None,
    max_error_count: int | None = None,
) -> list[Result]:
    """Return the result of ``function`` for each case, in order.

    A UserError stops no other case. At the end, one is raised with all messages and ``error_footer``.
    """

    def try_case(case: Case) -> Result | UserError:
        try:
            return function(case)
        except UserError as error:
            return UserError(str(error))  # without the traceback, whose frames reference the images

    pool = ThreadPoolExecutor(thread_count)
    try:
        results = list(track_progress(pool.map(try_case, cases), description, len(cases)))
    finally:
        pool.shutdown(cancel_futures=True)
    if messages := list(dict.fromkeys(str(result) for result in results if isinstance(result, UserError))):
        lines = messages[:max_error_count]
        if len(lines) < len(messages):
            lines.append(f"And {len(messages) - len(lines)} more.")
        raise UserError("\n".join([*lines, error_footer] if error_footer else lines))
    return [result for result in results if not isinstance(result, UserError)]
