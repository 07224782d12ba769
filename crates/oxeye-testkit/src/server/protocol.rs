//! The generations of Oxia that the embedded server can answer as.

use std::io;

const VARIABLE: &str = "OXEYE_PROTOCOL";

/// The generation of Oxia that a server answers as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// Oxia v0.17.1, which ignores the newer fields. It applies a write's puts, then its deletes,
    /// then its range deletes.
    V0_17_1,
    /// A later server. It announces its key order, applies a write's operations in the order in
    /// which they were made, can include the end of a range, deletes to the last key when a range
    /// has no end, takes a sequence put's missing deltas as 0, and refuses an invalid operation
    /// without failing the others.
    Newer,
}

impl Protocol {
    /// The protocol of a server that was not given one: what `OXEYE_PROTOCOL` names, or v0.17.1.
    ///
    /// # Errors
    ///
    /// If the variable is set to anything but `v0.17.1` or `newer`.
    pub fn from_environment() -> io::Result<Self> {
        let name = std::env::var_os(VARIABLE).unwrap_or_default();
        match name.to_str() {
            Some("" | "v0.17.1") => Ok(Self::V0_17_1),
            Some("newer") => Ok(Self::Newer),
            _ => {
                let message = format!("{VARIABLE} must be v0.17.1 or newer, not {name:?}");
                Err(io::Error::new(io::ErrorKind::InvalidInput, message))
            }
        }
    }
}
