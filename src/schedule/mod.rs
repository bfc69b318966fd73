//! Queueing, admission and placement. No I/O and no clock.
