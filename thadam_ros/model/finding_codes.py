"""The kinds of finding, by their usual severity, with what each means."""

ERRORS = {
    "damaged": "Part of a bag or a data folder could not be read.",
    "unfinished": "A data folder holds less than it was given.",
    "messages_lost": (
        "The node knows that messages were lost on their way to it, or it dropped some."
    ),
    "rejected": "Messages or rows are in the quarantine.",
    "bad_rows": "A step gave rows the status `bad`.",
    "early_end": (
        "A steady topic stops before the recording does. It is one warning if all but the logs "
        "stop together in a bag's last 12 s and no error is logged, as in a shutdown."
    ),
    "rate_drop": "A steady topic falls to about half its rate, or less, for 10 s.",
    "stamp_backwards": (
        "The header stamps of one frame or set of joints go back. It is a warning where the topic "
        "may have several publishers."
    ),
    "stamp_frozen": "Those stamps stand still for a second. That too may be only a warning.",
    "not_finite": (
        "A field that had been finite becomes NaN or infinite. One that goes in and out of NaN "
        'four times, over half of its messages or more, uses it for "no value". That is no '
        "finding, unless it is a standard sensor's measurement or makes rows `bad`, and then it is "
        "a warning. It is also a warning if the field began as NaN, has had it twice, or is in one "
        "of PX4's messages or on a `setpoint` topic. Lists are skipped, and so are fields in which "
        "NaN has a meaning: ranges, battery values, GPS with no fix, and a magnetometer's unused "
        "axes. Such a measurement is still a warning if it turns NaN for good. A scan is NaN if "
        "all its ranges are."
    ),
    "tf_two_parents": "A TF frame has two parents at once.",
    "tf_two_publishers": (
        "One TF edge is sent with two values that are over 1 cm or 0.01 rad apart. On `/tf`, it "
        "has leapt between them ten times. Otherwise one of the two is static, or both are and "
        "came within a second."
    ),
}
WARNINGS = {
    "topic_unreadable": (
        "A topic cannot be decoded, which is a fault of the reader and not of the recording. Its "
        "timing is still judged, as that of a topic with no stamps. For that, a data folder's bag "
        "must be unchanged and where it was converted from. It is an error if a rule needs the "
        "topic's values or stamps, if all of its messages were rejected, or if the node could not "
        "capture it."
    ),
    "gap": "A steady topic is silent for five of its intervals, and for at least 200 ms.",
    "messages_missing": (
        "A steady topic misses 1% or more of its messages in five places or more, or 5% during a "
        "spell of twenty losses. TF and diagnostics are exempt."
    ),
    "clock_step": "The wall clock was set, or a new run begins.",
    "mixed_clocks": (
        "A topic's stamps are on another clock than the rest: simulated among wall-clock ones or "
        "the reverse, over 2 s from them, or over 250 ms ahead. TF may be up to 2 s ahead, as "
        "localisers send it."
    ),
    "stamp_repeated": (
        "1% or more of a steady topic's stamps are on several messages. TF and diagnostics are "
        "exempt."
    ),
    "stamp_zero": "A steady topic has a header, and its stamps are all zero or turn to zero.",
    "malformed": (
        "Most of a topic's messages are longer than their definition, or have a second or more in "
        "a stamp's `nanosec`."
    ),
    "always_nan": "A measured field of a standard sensor message is NaN from first to last.",
    "values_frozen": (
        "A field that had been noisy stays the same for a second and ten messages, while the "
        "stamps go on. The pose of odometry, a ranger at its limit and a value that can rest at 0 "
        "are exempt, so a parked robot passes. A GPS that holds its position is not. Images and "
        "clouds are not looked at."
    ),
    "pose_jump": (
        "A position moves a metre or more in one step, far faster than in the step before."
    ),
    "tf_gap": "One edge of TF falls silent.",
    "tf_disconnected": "TF has several roots.",
    "tf_static_changed": "A static frame gets a new parent or a new value.",
    "log_error": "`/rosout` has an ERROR or FATAL message.",
    "diagnostic_error": "A diagnostic status is at ERROR.",
    "diagnostic_stale": "A diagnostic status is STALE.",
    "not_recording": "The capture node was stopped, had crashed or was paused.",
}
NOTES = {
    "late_start": "A steady topic begins after the recording does.",
    "topic_empty": (
        "The bag lists a topic that has no messages. A recording with none at all is an error."
    ),
    "copy_skipped": "A bag is a copy of another, or of a part of it, and only that one is checked.",
}
_RULES = (
    "topic", "min_rate", "max_rate", "max_gap", "max_latency", "signal", "min", "max", "tf",
    "never",
)  # fmt: skip
BUILT_IN_CODES = (*ERRORS, *WARNINGS, *NOTES)
CODES = (*BUILT_IN_CODES, *(f"expect.{key}" for key in _RULES))
