"""The rule `exploding`. It reads the weights, whose growth a norm layer hides from the head."""

from lightning_fk._diagnosis.course import BATCHES_OF_A_LEAP, Course
from lightning_fk._diagnosis.evidence import Suspicion
from lightning_fk._diagnosis.scales import Scales
from lightning_fk._output.findings import number

_PLAIN_LEAP, _LEAP_WITH_SYMPTOM, _LEAP_WITH_HIGH_LOSS, _LEAP_WITH_SPIKE = 10.0, 5.0, 3.0, 1.5
# Pretrained weights are lost to far smaller leaps. These are medians, since a new head may leap.
_PRETRAINED_LEAP, _PRETRAINED_LEAP_WITH_SPIKE, _PRETRAINED_LEAP_WITH_SYMPTOM = 1.5, 0.5, 0.1
_GROWTH_BEFORE_NAN, _LEAST_BATCHES = 1e3, 20


def exploding(course: Course, scales: Scales, *, has_symptom: bool = False) -> Suspicion | None:
    """A leap that only too high a rate explains, or a smaller one that did harm.

    It `has_symptom` if the features have collapsed, died or lost what they knew of the labels.
    """
    first, loss, leap = course.evidence.first_loss, course.loss, course.largest_leap
    has_spiked = is_up = has_fallen = False
    # A loss that can be negative, as a critic's or a policy's is, has no scale to compare with.
    if first is not None and loss is not None and course.lowest_loss >= 0:
        has_spiked, is_up = course.highest_loss > 2 * first, loss > 2 * first
        has_fallen = loss < first / 2
    has_overflowed = scales.origin is not None and scales.growth > _GROWTH_BEFORE_NAN
    is_under_way = course.evidence.batches >= _LEAST_BATCHES or scales.origin is not None
    signs = [
        is_under_way and leap.size > _PLAIN_LEAP and (has_spiked or not has_fallen),
        is_under_way and is_up and course.leap.size > _LEAP_WITH_HIGH_LOSS,
        has_symptom and leap.size > (_LEAP_WITH_SPIKE if has_spiked else _LEAP_WITH_SYMPTOM),
    ]
    if course.evidence.is_pretrained and not has_fallen:
        least = _PRETRAINED_LEAP_WITH_SPIKE if has_spiked else _PRETRAINED_LEAP
        signs.append(is_under_way and leap.median > least)
        signs.append(has_symptom and leap.median > _PRETRAINED_LEAP_WITH_SYMPTOM)
    if any(signs):
        block, step = leap.block, leap.step
        symptom = (
            f"Within {BATCHES_OF_A_LEAP} batches, weights from {block!r} on moved by up to "
            f"{number(leap.size)} times their own size"
        )
        if has_spiked and first is not None:
            symptom += f", and the loss rose from {number(first)} to {number(course.highest_loss)}"
    elif has_overflowed and scales.origin is not None and course.spoilt_block is not None:
        block, step = scales.origin.block or course.spoilt_block, scales.origin.step
        symptom = f"The values grew by a factor of {scales.growth:.0e}, and overflowed at {block!r}"
    else:
        return None
    remedy = (
        f"The {course.learning_rate()} is too high. Divide it by 10 or more, and warm it up. Under "
        "SGD, also check that the inputs and the targets have a size of about 1."
    )
    return course.quoting(Suspicion("exploding", block, step, symptom, remedy), block)
