//! `export`, `import` and `copy`: moving records with all that a program can tell of them.

mod copy;
mod export;
mod format;
mod import;
mod input;
mod item;
mod moment;
mod placement;
mod source;
mod staging;

pub(crate) use copy::Copy;
pub(crate) use export::Export;
pub(crate) use import::Import;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// So much of a temporary file stays in memory, so a small job needs no directory for it.
const UNSPILLED_BYTES: usize = 8 << 20;

/// A bar on stderr, drawn only if that is a terminal, and cleared when it is dropped.
fn progress(length: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

fn no_temporary_file() -> String {
    format!(
        "cannot use a temporary file in {} (TMPDIR names another place)",
        std::env::temp_dir().display()
    )
}
