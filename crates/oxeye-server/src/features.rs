//! What the server takes from the protocol of servers after Oxia v0.17.1.

/// The newer behaviour that a server shows. With none of it, it answers as Oxia v0.17.1 does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "control"), allow(unreachable_pub))]
pub struct Features {
    /// It announces the key order, applies a write by `op_index`, honours `end_inclusive`, takes
    /// an empty end of a range delete as open, and can refuse one operation as INVALID_ARGUMENT.
    pub newer_fields: bool,
    /// A sequence put with too few deltas takes the missing ones as 0, and is not rejected.
    pub pads_deltas: bool,
    /// A resumed notification call starts with an empty batch at the offset that it gave.
    pub confirms_resumed_calls: bool,
}

impl Default for Features {
    /// All that leaves the answers to a well-formed call of a v0.17.1 client as they are.
    fn default() -> Self {
        Self { newer_fields: true, pads_deltas: false, confirms_resumed_calls: false }
    }
}
