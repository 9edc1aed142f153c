"""Whether a target holds classes or numbers, where the caller has not said."""

from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument
from nearkin_server.collection.vote_options import task_for
from nearkin_server.predict import whole_numbers
from nearkin_server.predict.votes import Task
from nearkin_server.query.predicting.leave_one_out import leave_one_out
from nearkin_server.query.predicting.samples import sampled_column
from nearkin_server.shard.protocol import Reader, SearchParams

_JUDGED_ROWS = 500


def task_in(reader: Reader, params: SearchParams, stated: Task | None) -> Task:
    """`params.having` names the target. Only whole numbers need a look at the rows."""
    schema, target = reader.state.schema, params.having
    assert target is not None
    schema.check_not_features([target], "be the target too; each row would give its own answer")
    if stated or schema.type_of(target) != "int":
        return task_for(schema, target, stated)
    labels = sampled_column(reader, params).values
    if whole_numbers.are_few(labels):
        return "classify"
    sample = leave_one_out(reader, params, _JUDGED_ROWS, 1)
    nearest = sample.voters.non_duplicates.values[:, 0]
    if task := whole_numbers.task_of(labels, sample.truth.values, nearest):
        return task
    raise InvalidArgument(
        f"{quoted(target)} holds whole numbers from {labels.min()} to {labels.max()}, which could "
        'be quantities or classes; set the task to "regress" or "classify"'
    )
