//! `export` and `import`: records as JSON Lines.

mod export;
mod format;
mod import;
mod placement;
mod source;
mod stored;

pub(crate) use export::Export;
pub(crate) use import::Import;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar on stderr, drawn only if that is a terminal, and cleared when it is dropped.
fn progress(length: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// `1 record`, `2 records`.
pub(crate) fn records(count: u64) -> String {
    format!("{count} record{}", if count == 1 { "" } else { "s" })
}
