"""Operations that find rows like some examples and unlike others."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from nearkin._operations.base import Handle, Operation
from nearkin._operations.per_query import Lists, Where, bounds_of, has_lists, is_sparse, restricted
from nearkin._operations.prepared import field, prepared
from nearkin._operations.queries import field_names, fields_of, reply_width, runs_of
from nearkin._operations.rows import ArrayLike, Missing
from nearkin._operations.search import pinned_names, ranking_fields, with_lookups, with_options
from nearkin.core import wire
from nearkin.core.columns import Column, as_column, as_ids
from nearkin.core.columns.arrays import untensored
from nearkin.core.columns.cells import is_null
from nearkin.core.columns.reading import check_ordered, is_lone
from nearkin.core.expressions import Expression, Filter
from nearkin.core.rpc import Rpc, is_small
from nearkin.core.vector_input import as_matrix, stack_tables
from nearkin.core.vectors import Matrix
from nearkin.errors import InvalidArgument
from nearkin.results import Hits
from nearkin.v1 import search_pb2 as pb

Strategy = Literal["average", "best"]

# The server reads a vector for each example of a request, so an id counts as this many bytes.
_EXAMPLE_BYTES = 512
# The users of one request. "best" makes a search for each example, and so takes far fewer.
_USERS: dict[Strategy, int] = {"average": 2048, "best": 64}


def recommend(
    self: Handle,
    positive: ArrayLike,
    negative: ArrayLike | None = None,
    k: int = 10,
    *,
    positive_weights: ArrayLike | None = None,
    negative_weights: ArrayLike | None = None,
    strategy: Strategy = "average",
    source: str | None = None,
    missing: Missing = "error",
    where: Filter | None = None,
    boost: Expression | None = None,
    after: str | None = None,
    recall: float | None = None,
    exact: bool = False,
    exclude: ArrayLike | None = None,
    fields: Iterable[str] | bool = (),
    vectors: bool = False,
    diversity: float = 0,
    group_by: str | None = None,
    per_group: int | None = None,
    timeout: float | None = None,
) -> Operation[Hits]:
    """Find rows like some examples and unlike others, as one query; see ``search``.

    Args:
        positive: Ids, which are left out of the result, or vectors. A flat list of integers is
            read as ids.
        negative: Likewise.
        strategy: ``"average"`` searches near 2 * mean(positive) - mean(negative). ``"best"``
            ranks by the nearest positive, and drops rows that are nearer to a negative.
        source: Another collection to look the ids up in. They are then not left out.
        missing: ``"skip"`` goes on without an unknown id, instead of raising ``NotFound``.
    """
    shared = k, recall, exact, field_names(fields), vectors, diversity, group_by, per_group
    request = _recommend_options(self.name, source, missing, strategy, *shared)
    where_field, extras = restricted("Recommend", where, exclude, 1)
    request += where_field + ranking_fields("Recommend", boost, after, 1)
    request += fields_of(extras, "Recommend", slice(0, 1))
    request += _lone_examples("positive", positive, positive_weights)
    request += _lone_examples("negative", negative, negative_weights)
    rpc = Rpc("Recommend", request, timeout, is_small(1, reply_width(k, vectors)))
    return Hits([(yield rpc).neighbors], rpc)


def recommend_batch(
    self: Handle,
    positive: ArrayLike,
    negative: ArrayLike | None = None,
    k: int = 10,
    *,
    positive_weights: ArrayLike | None = None,
    negative_weights: ArrayLike | None = None,
    strategy: Strategy = "average",
    source: str | None = None,
    missing: Missing = "error",
    where: Where = None,
    boost: Expression | None = None,
    recall: float | None = None,
    exact: bool = False,
    exclude: ArrayLike | None = None,
    fields: Iterable[str] | bool = (),
    vectors: bool = False,
    diversity: float = 0,
    group_by: str | None = None,
    per_group: int | None = None,
    timeout: float | None = None,
) -> Operation[Hits]:
    """As ``recommend``, for any number of users. ``hits[i]`` has the rows of user i.

    Args:
        positive: For each user a list of ids or a matrix of vectors; or a SciPy sparse matrix,
            with a row for each user, that is not zero in the columns of their ids.
        negative: Likewise. None in place of a list is an empty one.
        positive_weights: For each user, a weight for each of their examples.
        missing: With ``"skip"``, a user who has no known positive gets no rows, and is no error.
        where: One filter, or a filter or None for each user.
        exclude: One list of ids, a list for each user, or a sparse matrix as above.
    """
    shared = k, recall, exact, field_names(fields), vectors, diversity, group_by, per_group
    options = _recommend_options(self.name, source, missing, strategy, *shared)
    sides = [_Examples.of("positive", positive, positive_weights)]
    users = sides[0].users
    if negative is not None:
        sides.append(_Examples.of("negative", negative, negative_weights))
        if sides[1].users != users:
            raise InvalidArgument(f"negative has {sides[1].users} lists for {users} users")
    elif negative_weights is not None:
        raise InvalidArgument("there are negative_weights, but no negative examples")
    if missing != "skip" and len(cold := np.flatnonzero(np.diff(sides[0].bounds) == 0)):
        raise InvalidArgument(
            f"user {cold[0]} has no positive example; with missing='skip' such a user gets no rows"
        )
    where_field, extras = restricted("Recommend", where, exclude, users)
    options += where_field + ranking_fields("Recommend", boost, None, users)
    if not users:
        return Hits([pb.Neighbors(plan="exact")])
    extras += sides
    sizes, width = np.zeros(users, np.int64), reply_width(k, vectors)
    runs = runs_of(sizes, width, extras, _USERS[strategy])
    if len(runs) > 1:
        # A request has work that its users share, so a small last one would cost them the most.
        runs = runs_of(sizes, width, extras, math.ceil(users / len(runs)))
        options += yield from pinned_names("Recommend", self.name, source)

    def part(run: slice) -> Rpc:
        return Rpc("Recommend", options + fields_of(extras, "Recommend", run), timeout)

    responses = yield [partial(part, run) for run in runs]
    return Hits([response.neighbors for response in responses])


@prepared
def _recommend_options(
    collection: str, source: str | None, missing: str, strategy: str, *shared: Any
) -> Message:
    request = pb.RecommendRequest(collection=collection, strategy=wire.STRATEGY.number(strategy))
    return with_options(with_lookups(request, source, missing), *shared)


class _Examples(NamedTuple):
    """The positive or the negative examples of every user in a batch."""

    what: str
    examples: Column | Matrix
    #: Where each user's examples start, and where the last one's end.
    bounds: NDArray[np.int64]
    weights: Column | None

    @classmethod
    def of(cls, what: str, lists: Any, weights: Any) -> "_Examples":
        if is_lone(lists) or (is_sparse(lists) and lists.ndim != 2):
            raise InvalidArgument(f"{what} must have a list of examples for each user")
        check_ordered(lists, what)
        if what == "positive" and is_sparse(lists) and (lists.tocsr().data < 0).any():
            raise InvalidArgument(
                "positive has values below 0, which would count as likes; "
                "pass positive=ratings > 0 and negative=ratings < 0"
            )
        lists = lists if hasattr(lists, "shape") or hasattr(lists, "__len__") else list(lists)
        examples: Column | Matrix
        if _has_vectors(lists):
            examples, bounds = _stacked(lists, what)
        else:
            _refuse_bytes(lists, what, "vectors[:, None]")
            examples, bounds = Lists.of(lists, what)
        if weights is None:
            return cls(what, examples, bounds, None)
        if is_sparse(lists) or is_sparse(weights) or is_lone(weights):
            raise InvalidArgument(f"{what}_weights and {what} must both have a list for each user")
        for own in lists if isinstance(lists, list | tuple) else ():
            check_ordered(own, what)
        own = Lists.of(weights, f"{what}_weights", _as_weights)
        if not np.array_equal(own.bounds, bounds):
            raise InvalidArgument(f"{what}_weights must have a weight for each of {what}")
        return cls(what, examples, bounds, own.values)

    @property
    def users(self) -> int:
        return len(self.bounds) - 1

    def field(self, method: str, queries: slice) -> bytes:
        bounds = self.bounds[queries.start : queries.stop + 1]
        own, examples = slice(bounds[0], bounds[-1]), self.examples
        if isinstance(examples, Matrix):
            examples = examples._replace(values=examples.values[own])
        else:
            examples = examples.take(own)
        weights = self.weights and self.weights.take(own)
        return _examples_field(self.what, examples, weights, np.diff(bounds).tolist())

    def query_bytes(self) -> NDArray[np.int64]:
        examples = self.examples
        if isinstance(examples, Matrix):
            return np.diff(self.bounds) * (examples.values[:1].nbytes + 8)
        sizes = Lists(examples, self.bounds).query_bytes()
        sizes += np.diff(self.bounds) * _EXAMPLE_BYTES
        return sizes


def _has_vectors(lists: Any) -> bool:
    """Whether the users' examples are matrices, and not lists of ids."""
    if len(shape := getattr(lists, "shape", ())) > 1:
        return len(shape) > 2
    lists = lists.to_pylist() if hasattr(type(lists), "to_pylist") else lists
    for own in lists:
        if hasattr(own, "__len__") and not (is_lone(own) or is_sparse(own)) and len(own):
            return len(getattr(own, "shape", ())) > 1 or has_lists(own)
    return False


def _stacked(matrices: Any, what: str) -> tuple[Matrix, NDArray[np.int64]]:
    parts = [as_matrix([] if is_null(own) else own, what) for own in matrices]
    filled = [part for part in parts if len(part.values)] or [as_matrix([], what)]
    bounds = bounds_of([len(part.values) for part in parts])
    if any(part.cells for part in filled):
        return stack_tables(filled, what), bounds
    forms = {(part.values.shape[1], part.values.dtype == np.uint8, part.names) for part in filled}
    if len(forms) > 1:
        raise InvalidArgument(f"{what} must have vectors of one length and kind for every user")
    values = np.concatenate([part.values for part in filled])
    return filled[0]._replace(values=values), bounds


def _lone_examples(what: str, examples: Any, weights: Any) -> bytes:
    if examples is None and weights is None:
        return b""
    if weights is not None:
        check_ordered(examples, what)
        weights = _as_weights(weights, f"{what}_weights")
    return _examples_field(
        what, _ids_or_vectors([] if examples is None else examples, what), weights
    )


def _ids_or_vectors(examples: Any, what: str) -> Column | Matrix:
    if is_sparse(examples):
        raise InvalidArgument(
            f"{what} is sparse; give its ids with .nonzero()[-1], or its vectors with .toarray()"
        )
    if isinstance(examples, Mapping):
        raise InvalidArgument(f"{what} is a mapping; give its ids, and {what}_weights if any")
    if is_lone(examples):
        return as_ids(examples, what)
    if not (isinstance(examples, list) or hasattr(examples, "shape")):
        examples = examples if hasattr(examples, "__array__") else list(examples)
    if len(getattr(examples, "shape", ())) > 1 and not hasattr(examples, "dtype"):
        return as_matrix(examples, what)  # A frame, whose columns are matched by name.
    try:
        cells = list(map(untensored, examples)) if type(examples) is list else untensored(examples)
        array = np.asarray(cells)
    except ValueError:
        raise InvalidArgument(
            f"{what} must be all ids, or vectors of one length; for many users, use recommend_batch"
        ) from None
    if array.ndim == 2 and array.dtype.kind in "US":
        raise InvalidArgument(
            f"{what} must be one list of ids; for many users, use recommend_batch"
        )
    has_rows = array.dtype == object and array.size and _is_row(array.flat[0])
    if array.size and (array.ndim > 1 or array.dtype.kind == "f" or has_rows):
        return as_matrix(examples, what)
    _refuse_bytes(examples, what, "[vector]")
    return as_ids(examples if array.size else [], what)


def _refuse_bytes(ids: Any, what: str, as_vectors: str) -> None:
    """Stored vectors of bytes come back as such arrays, and read as ids would find other rows."""
    if isinstance(ids, np.ndarray) and ids.size and ids.dtype in (np.int8, np.uint8):
        raise InvalidArgument(
            f"{what} is an array of {ids.dtype}, which could be ids or vectors; "
            f"pass {as_vectors} for vectors, or .tolist() for ids"
        )


def _is_row(cell: object) -> bool:
    return isinstance(cell, Mapping) or not is_lone(cell)


def _as_weights(weights: Any, what: str) -> Column:
    column = as_column(weights, what)
    if column.size and (column.type not in ("int", "float") or not column.has_value.all()):
        raise InvalidArgument(f"{what} must be numbers")
    return Column("float", column.values.astype(np.float64))


def _examples_field(
    what: str, examples: Column | Matrix, weights: Column | None, counts: Iterable[int] = ()
) -> bytes:
    message = pb.Examples(weights=weights.values.tolist() if weights else (), counts=counts)
    if isinstance(examples, Matrix):
        wire.write_matrix(message.vectors, examples)
    elif examples.size:
        wire.write_column(message.ids, examples)
    return field("Recommend", what, message.SerializeToString())
