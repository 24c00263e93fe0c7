"""The rule `exploding`. It reads the weights, whose growth a norm layer hides from the head."""

from torch import nn

from lightning_fk._diagnosis.course import BATCHES_OF_A_LEAP, Course
from lightning_fk._diagnosis.evidence import Suspicion
from lightning_fk._diagnosis.scales import Scales
from lightning_fk._output.findings import number

_HUGE_LEAP, _PLAIN_LEAP, _LEAP_WITH_HARM, _LEAP_WITH_HARM_AND_SPIKE = 30.0, 10.0, 5.0, 1.5
# Pretrained weights are lost to far smaller leaps. These are medians, since a new head may leap.
_PRETRAINED_LEAP, _PRETRAINED_LEAP_WITH_SPIKE, _PRETRAINED_LEAP_WITH_HARM = 1.5, 0.5, 0.1
_PRETRAINED_RISE = 1.4
_LEAP_OF_TOKENS_WITH_HARM = 1.4  # a median too
_GROWTH_BEFORE_NAN, _LEAST_BATCHES = 1e3, 20


def exploding(
    course: Course, scales: Scales, *, has_symptom: bool = False, is_silent: bool = False
) -> Suspicion | None:
    """A leap that only too high a rate explains, or a smaller one that did harm.

    It `has_symptom` if the features have collapsed, died or lost what they knew of the labels. It
    `is_silent` if they never knew anything, as those of tokens do not until they have learnt.
    """
    first, loss, leap = course.evidence.first_loss, course.loss, course.largest_leap
    rise, has_spiked, has_loss = 1.0, False, False
    # A loss that can be negative, as a critic's or a policy's is, has no scale to compare with.
    if first and loss is not None and course.lowest_loss >= 0:
        rise, has_spiked, has_loss = loss / first, course.highest_loss > 2 * first, True
    signs, is_sure = [], True
    if course.evidence.batches >= _LEAST_BATCHES or scales.origin is not None:
        signs += [leap.size > _PLAIN_LEAP and (has_spiked or rise > 0.5)]
        signs += [rise > 2 and course.leap.size > _LEAP_WITH_HARM]
        # To reach targets that are far from 0, weights must grow much before the loss can fall.
        is_sure = has_spiked or not has_loss or leap.size > _HUGE_LEAP
    if has_symptom or is_silent:
        least = _LEAP_WITH_HARM_AND_SPIKE if has_spiked and has_symptom else _LEAP_WITH_HARM
        has_tokens = any(isinstance(x, nn.Embedding) for x in course.host.model.modules())
        signs += [leap.size > least, has_tokens and leap.median > _LEAP_OF_TOKENS_WITH_HARM]
    block, step = leap.block, leap.step
    if course.evidence.is_pretrained and rise > 0.5:
        least = _PRETRAINED_LEAP_WITH_SPIKE if has_spiked else _PRETRAINED_LEAP
        least = _PRETRAINED_LEAP_WITH_HARM if has_symptom or rise > _PRETRAINED_RISE else least
        if leap.median > least and (has_symptom or course.evidence.batches >= _LEAST_BATCHES):
            signs, block, is_sure = [True], leap.median_block, True
    has_overflowed = scales.growth > _GROWTH_BEFORE_NAN and course.spoilt_block is not None
    if any(signs):
        batches = min(BATCHES_OF_A_LEAP, course.batches)
        symptom = (
            f"Within {batches} batches, weights from {block!r} on moved by up to "
            f"{number(leap.size)} times their own size"
        )
        if has_spiked and first is not None:
            symptom += f", and the loss rose from {number(first)} to {number(course.highest_loss)}"
    elif has_overflowed and scales.origin is not None:
        block, step, is_sure = (
            scales.origin.block or course.spoilt_block or "",
            scales.origin.step,
            True,
        )
        symptom = f"The values grew by a factor of {scales.growth:.0e}, and overflowed at {block!r}"
    else:
        return None
    remedy = (
        f"The {course.learning_rate()} is too high. Divide it by 10 or more, and warm it up. Under "
        "SGD, also check that the inputs and the targets have a size of about 1."
    )
    return course.quoting(Suspicion("exploding", block, step, symptom, remedy, is_sure), block)
