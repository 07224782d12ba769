//! The findings, as lines.

use anyhow::{Result, bail};
use clap::builder::styling::AnsiColor;
use serde::Serialize;

use super::advice::Step;
use crate::output::Output;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    #[serde(rename = "check")]
    pub(super) step: Step,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) shard: Option<i64>,
    pub(super) status: Verdict,
    pub(super) detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) fix: Option<String>,
}

impl Finding {
    pub(super) fn ok(step: Step, detail: impl Into<String>) -> Self {
        Self { step, shard: None, status: Verdict::Ok, detail: detail.into(), fix: None }
    }

    pub(super) fn warning(step: Step, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Verdict::Warning, fix: Some(fix.into()), ..Self::ok(step, detail) }
    }

    pub(super) fn failure(step: Step, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Verdict::Failed, ..Self::warning(step, detail, fix) }
    }

    pub(super) fn on(self, shard: i64) -> Self {
        Self { shard: Some(shard), ..self }
    }
}

pub(super) struct Report<'a> {
    out: &'a mut Output,
    checks: usize,
    failures: usize,
}

impl<'a> Report<'a> {
    pub(super) fn new(out: &'a mut Output) -> Self {
        Self { out, checks: 0, failures: 0 }
    }

    pub(super) fn add(&mut self, finding: Finding) -> Result<()> {
        self.checks += 1;
        self.failures += usize::from(finding.status == Verdict::Failed);
        if self.out.wants_json { self.out.json(&finding) } else { self.print(&finding) }?;
        self.out.flush()
    }

    fn print(&mut self, Finding { step, shard, status, detail, fix }: &Finding) -> Result<()> {
        match status {
            Verdict::Ok => self.out.label("ok  ", AnsiColor::Green),
            Verdict::Warning => self.out.label("warn", AnsiColor::Yellow),
            Verdict::Failed => self.out.label("FAIL", AnsiColor::Red),
        }?;
        let shard = shard.map(|shard| format!("shard {shard} ")).unwrap_or_default();
        let step = format!("{step:?}").to_lowercase();
        self.out.block(format!("  {shard}{step}: {detail}").as_bytes())?;
        fix.as_ref().map_or(Ok(()), |fix| self.out.block(format!("      fix: {fix}").as_bytes()))
    }

    pub(super) fn finish(self) -> Result<()> {
        match self.failures {
            0 => Ok(()),
            failures => bail!("{failures} of {} checks failed", self.checks),
        }
    }
}
