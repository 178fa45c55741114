"""The only scheduler. Images, tiles, frames and tensors are decoded, queued, batched and run here.

images ─ decode ─ cut into tiles ─ queue ─ batch ─ runner ─ merge tiles ─ a secondary model's session ─ results
"""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from trtbuild.core.bundle.preprocess import Preprocess, check_multiple
from trtbuild.core.images.channels import with_four_channels
from trtbuild.core.images.image import Image
from trtbuild.core.tasks.merging import merged, without_prototypes
from trtbuild.core.tasks.results import Result
from trtbuild.runtime.batching import Batcher, Client, Job
from trtbuild.runtime.request import Request
from trtbuild.runtime.runner import ImageJob, PendingImage, Runner
from trtbuild.runtime.secondary import Secondary
from trtbuild.runtime.tensors import Joined, Outputs, TensorLike, check_inputs, shape_and_dtype
from trtbuild.runtime.threads import Threads
from trtbuild.runtime.user_code import UserCode, each

_DECODING_THREADS = min(os.cpu_count() or 1, 8)
_MOST_FORMS = 1024
_UNLESS_CANCELLED = suppress(InvalidStateError)  # another thread may cancel an answer at any moment


class Answer(Protocol):
    """The part of a `Future` that a session calls, from any thread. Work for a cancelled one is dropped."""

    def cancelled(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...

    def set_exception(self, exception: BaseException, /) -> None: ...


class _Batch(NamedTuple):
    preprocess: Preprocess
    jobs: list[ImageJob]


class Session:
    """Any thread may call it."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.manifest = runner, runner.manifest
        self.queue = Batcher(functools.partial(_run_batch, runner), runner.slots, runner.most_rows)
        self._decoders = Threads(_DECODING_THREADS, "trtbuild-decode")
        self._forms: dict[Hashable, tuple[Hashable, int]] = {}
        """The names, shapes and types that `tensor_job` has checked, and their jobs' kind and rows."""

    def predict(self, sources: Iterable[Any], request: Request) -> list[Result]:
        """In order. It reads only far enough ahead to keep the GPU busy."""
        runner, size = self.runner, 1 if request.tiling else self.manifest.options.max_batch
        is_plain = not (request.tiling or request.secondary)
        groups: Iterable[Sequence[PendingImage]]
        if isinstance(sources, (list, tuple)) and 0 < len(sources) <= size and is_plain:
            groups = [
                images := [runner.take(x, f"Image {i}", False, request.bgr) for i, x in enumerate(sources)]
            ]
            if len(images) == 1 or sum(map(callable, images)) <= 1:  # nothing could overlap
                groups = [decoded := list(map(_decoded, images))]
                if len(batches := self._batches(decoded, request)) == 1:
                    return runner.predict(batches[0].jobs, batches[0].preprocess, len(images))
        else:  # an iterator may fill one buffer again and again, and is read before the last image has run
            lends = not isinstance(sources, (list, tuple))
            sources = each(self.user_code(request), sources) if lends else sources
            taken = (runner.take(x, f"Image {i}", lends, request.bgr) for i, x in enumerate(sources))
            groups = iter(lambda: list(itertools.islice(taken, size)), [])
        if runner.slots == 1 and not request.secondary:
            return [result for group in groups for result in self._run_here(group, request)]
        ahead = runner.slots + (0 if request.tiling else _DECODING_THREADS // size)
        results: list[Result] = []
        flights: deque[Future[list[Result]]] = deque()
        try:
            for group in groups:
                flights.append(Future())
                self.submit(group, request, flights[-1])
                if len(flights) > ahead:
                    results += flights.popleft().result()
            return results + [result for flight in flights for result in flight.result()]
        finally:
            for flight in flights:
                flight.cancel()

    def submit(
        self,
        images: Sequence[PendingImage],
        request: Request,
        answer: Answer,
        client: Client | None = None,
        start: Callable[[Callable[[], None]], object] | None = None,
    ) -> None:
        """Returns at once, and `answer` gets a result for each image. With tiles, there must be one.

        `start` runs decoding and merging on some thread, in place of the session's own.
        """
        start = start or self._decoders.start
        decoded = _Gather(
            len(images), answer, functools.partial(self._enqueue, request, answer, client, start)
        )
        for index, image in enumerate(images):
            if callable(image) or request.tiling or request.secondary:  # an image to cut up is uploaded first
                start(functools.partial(decoded.put, index, _decoded, image))
            else:
                decoded.put(index, _decoded, image)

    def user_code(self, request: Request) -> list[UserCode]:
        others = request.secondary.sessions if request.secondary else ()
        return [session.runner.user_code for session in (self, *others)]

    def infer(self, inputs: Mapping[str, TensorLike], on_device: bool = False) -> dict[str, Any]:
        self._check(inputs)
        return self.runner.infer(inputs, on_device)

    def tensor_job(self, tensors: Outputs, answer: Answer, *, head: bool = False) -> Job:
        """`infer`, as a job for `queue`, where it shares a batch with others if it can. Or `infer_head`, alone."""
        form = head, *[(name, x.shape, x.dtype) for name, x in tensors.items()]
        if (known := self._forms.get(form)) is None:
            self._check(tensors)
            known = self._kind_and_rows(tensors, head)
            if len(self._forms) < _MOST_FORMS and all(x.minimum is None for x in self.manifest.inputs):
                self._forms[form] = known
        return Job(known[0], tensors, known[1], functools.partial(_settle, answer), answer.cancelled)

    def close(self) -> None:
        """Blocks until what is waiting has run."""
        self.queue.close()
        self._decoders.wait()
        self.runner.close()

    def _batches(self, images: Sequence[Image], request: Request) -> list[_Batch]:
        """In the images' order. The queue joins those of one input size again."""
        if request.preprocess.planes == 4:
            images = list(map(with_four_channels, images))
        if request.tiling and len(windows := request.tiling.windows(images[0].height, images[0].width)) > 1:
            images = list(map(self._shared(request, images[0]).window, windows))
        batches: list[_Batch] = []
        for image in images:
            preprocess, at = request.place(image)
            jobs = batches[-1].jobs if batches else []
            if not jobs or jobs[0].at.size != at.size or len(jobs) == self.manifest.options.max_batch:
                batches.append(_Batch(preprocess, jobs := []))
            jobs.append(ImageJob(image, at, request.thresholds))
        return batches

    def _shared(self, request: Request, image: Image) -> Image:
        """Only the host holds a fourth channel."""
        return image if request.preprocess.planes == 4 else self.runner.share(image)

    def _run_here(self, images: Sequence[PendingImage], request: Request) -> list[Result]:
        run, batches = self.runner.predict, self._batches(list(map(_decoded, images)), request)
        return _joined(request, [_kept(request, run(jobs, kind, len(jobs))) for kind, jobs in batches])

    def _enqueue(
        self, request: Request, answer: Answer, client: Client | None, start: Any, images: list[Image]
    ) -> None:
        def join(parts: list[list[Result]]) -> None:
            _settle(answer, _attempt(_joined, request, parts))

        def join_elsewhere(parts: list[list[Result]]) -> None:  # merging tiles would hold up the next batch
            start(functools.partial(join, parts))

        if secondary := request.secondary:
            images = [self._shared(request, image) for image in images]
            then = functools.partial(self._run_secondary, secondary, images, answer, client)
            answer = _Then(answer, lambda results: self._decoders.start(functools.partial(then, results)))
        batches = self._batches(images, request)
        done = _Gather(len(batches), answer, join_elsewhere if request.tiling else join)
        finishes = (functools.partial(done.put, index, _kept, request) for index in itertools.count())
        self.queue.submit(
            *(Job(kind, x, len(x), next(finishes), answer.cancelled, client) for kind, x in batches)
        )

    def _kind_and_rows(self, tensors: Outputs, head: bool) -> tuple[Hashable, int]:
        runner, rows = self.runner, {x.shape[:1] for x in tensors.values()}
        if head or not self.manifest.shares_batches or len(rows) > 1:
            return runner.infer_head if head else runner.infer, runner.most_rows
        return tuple(tensors[x.name].shape[1:] for x in self.manifest.inputs), rows.pop()[0]

    def _run_secondary(
        self,
        secondary: Secondary,
        images: list[Image],
        answer: Answer,
        client: Client | None,
        results: list[Result],
    ) -> None:
        """The crops of all these images are queued together, so they fill the secondary model's batches."""

        def finish(of_crops: list[Result]) -> None:
            _settle(answer, secondary.attached(results, of_crops))

        try:
            if crops := [
                crop for pair in zip(results, images, strict=True) for crop in secondary.crops(*pair)
            ]:
                session = secondary.session_beside(self.runner.device)
                session._enqueue(secondary.request, _Then(answer, finish), client, None, crops)
            else:
                finish([])
        except Exception as error:
            _settle(answer, error)

    def _check(self, inputs: Mapping[str, TensorLike]) -> None:
        check_inputs(inputs, self.manifest.inputs)
        if preprocess := self.manifest.letterbox:
            _, first, second, third = shape_and_dtype(inputs[self.manifest.inputs[0].name])[0]
            size = (second, third) if preprocess.layout == "NCHW" else (first, second)
            check_multiple("images", size, preprocess.stride)


class _Then:
    """An `Answer` whose result goes to `then`. Errors and cancelling are `answer`'s."""

    def __init__(self, answer: Answer, then: Callable[[Any], None]) -> None:
        self.cancelled, self.set_exception, self.set_result = answer.cancelled, answer.set_exception, then


class _Gather:
    """Collects parts from any threads. After the last, `then` gets them in order, or `answer` the first's error."""

    def __init__(self, count: int, answer: Answer, then: Callable[[list[Any]], None]) -> None:
        self._parts, self._answer, self._then = [None] * count, answer, then
        self._arrivals = itertools.count(1)

    def put(self, index: int, make: Callable[..., Any], *arguments: Any) -> None:
        if self._answer.cancelled():
            return
        self._parts[index] = _attempt(make, *arguments)
        if next(self._arrivals) == len(self._parts):
            errors = (part for part in self._parts if isinstance(part, Exception))
            if error := next(errors, None) or _attempt(self._then, self._parts):
                _settle(self._answer, error)


def _attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, or its exception."""
    try:
        return work(*arguments)
    except Exception as error:
        return error


def _settle(answer: Answer, outcome: Any) -> None:
    with _UNLESS_CANCELLED:
        (answer.set_exception if isinstance(outcome, Exception) else answer.set_result)(outcome)


def _decoded(image: PendingImage) -> Image:
    return image() if callable(image) else image


def _kept(request: Request, results: list[Result] | Exception) -> list[Result]:
    """What to hold of a batch's results until the other batches have run."""
    if isinstance(results, Exception):
        raise results
    return list(map(without_prototypes, results)) if request.tiling else results


def _joined(request: Request, batches: list[list[Result]]) -> list[Result]:
    results = [result for batch in batches for result in batch]
    if not request.tiling:
        return results
    windows = request.tiling.windows(results[0].height, results[0].width)  # the first is the whole image
    return [merged(results, windows, request.tiling, request.thresholds)]


def _run_batch(runner: Runner, kind: Hashable, payloads: list[Any]) -> list[Any]:
    if isinstance(kind, Preprocess):
        jobs = [job for payload in payloads for job in payload]
        results = iter(runner.predict(jobs, kind, runner.batch_for(len(jobs))))
        return [list(itertools.islice(results, len(payload))) for payload in payloads]
    if callable(kind):
        return [kind(payloads[0])]
    ends = list(itertools.accumulate(len(next(iter(tensors.values()))) for tensors in payloads))
    if not (spare := runner.batch_for(ends[-1]) - ends[-1]) and len(payloads) == 1:
        return [runner.infer(payloads[0])]
    outputs = runner.infer(
        {
            name: Joined([*(tensors[name] for tensors in payloads), *[first[:1]] * spare])
            for name, first in payloads[0].items()
        }
    )
    return [{name: y[a:b] for name, y in outputs.items()} for a, b in itertools.pairwise([0, *ends])]
