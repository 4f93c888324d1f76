//! What the rules want in the store for a record, and how that differs from what its key has there.

use super::Transition;
use crate::rules::expr::Scope;
use crate::rules::record::Record;
use crate::rules::write::{DataType, Wanted, Wants};
use crate::state::Body;
use crate::state::derive::Derived;
use crate::state::job::Job;
use crate::state::output::{Diff, OutputGroup};
use crate::state::write::{Op, Write};

impl Transition<'_> {
    /// What the immediate writes want, or the others.
    pub(super) fn wants(&self, is_immediate: bool, scope: &Scope<'_>, failed: u64) -> Wants {
        let mut wants = Wants::default();
        let rules =
            self.rules.writes.iter().filter(|write| write.is_immediate == is_immediate && !write.kind.is_notice());
        rules.for_each(|write| write.eval(scope, failed, &mut wants));
        wants
    }

    pub(super) fn blanks(&self, is_immediate: bool, scope: &Scope<'_>) -> Vec<Wanted> {
        let rules =
            self.rules.writes.iter().filter(|write| write.is_immediate == is_immediate && !write.kind.is_notice());
        rules.flat_map(|write| write.blanks(scope)).collect()
    }

    /// For the outputs that are not immediate.
    pub(super) fn diff(&self, job: Option<&Job>, wanted: Vec<Wanted>, rewrites: bool) -> Diff {
        let Body { outputs: old, immediate_outputs: other, .. } = &self.state.body;
        let touched_ms = job.and_then(|job| self.touched_by(job)).unwrap_or_default().max(self.state.touched_ms);
        let author = self.context.author(self.rules, job.map(|job| &job.record.message), touched_ms);
        OutputGroup { old, other, is_one_of_two: self.rules.has_immediate_writes() }.diff(wanted, rewrites, &author)
    }

    /// The notices of a change of the key's values or, if the rules write none, of any change. Also the first error.
    pub(super) fn notices(
        &self,
        scope: &Scope<'_>,
        changes_values: bool,
        is_changed: bool,
    ) -> (Vec<Write>, Option<String>) {
        let (writes, mut wants) = (&self.rules.writes, Wants::default());
        if changes_values || (is_changed && writes.iter().all(|write| write.kind.is_notice())) {
            writes.iter().filter(|write| write.kind.is_notice()).for_each(|write| write.eval(scope, 0, &mut wants));
        }
        let notices = wants.wanted.into_iter().filter_map(|wanted| {
            Some(Write { target: wanted.target, op: Op::Put { arguments: wanted.arguments?, ttl: None }, claim: None })
        });
        (notices.collect(), wants.error)
    }

    /// Why the store would refuse `write`, if it has just refused one like it.
    pub(super) fn refusal(&self, write: &Write) -> Option<String> {
        let size = |write: &Write| {
            write.arguments().first().filter(|_| write.target.kind == DataType::Vset).map(|vector| vector.len())
        };
        let is_like = |refused: &Write| {
            (&refused.target.name, refused.target.kind, size(refused))
                == (&write.target.name, write.target.kind, size(write))
        };
        let (_, reason) = self.state.refused.0.iter().find(|(refused, _)| write.is_required() && is_like(refused))?;
        Some(format!("Redis refused the write to `{}`: {reason}", write.target.name))
    }

    /// Adds the writes that bring the immediate outputs up to the newest record that a crash cannot take back.
    #[inline]
    pub(super) fn follow_immediates(&mut self, rewrites: bool, may_notify: bool, writes: &mut Vec<Write>) {
        if !self.rules.has_immediate_writes() && self.state.body.immediate_outputs.is_empty() {
            return;
        }
        let cursor = self.state.durable.clone();
        let record = cursor.latest.as_deref().filter(|_| !cursor.is_cleared);
        let fingerprint = record.and_then(|record| self.rules.fingerprint(record));
        if fingerprint.is_some() && fingerprint == self.state.followed && !rewrites {
            return;
        }
        let mut diff = self.immediate_diff(record, cursor.before.as_deref(), rewrites);
        if diff.writes.iter().any(|write| self.refusal(write).is_some()) {
            return;
        }
        let results = Derived::saved(self.rules, &self.state.body).values;
        let scope = self.context.scope(self.rules, cursor.latest.as_deref(), cursor.before.as_deref());
        let notices = self.notices(&Scope { results: &results, ..scope }, diff.changes_values && may_notify, false).0;
        writes.append(&mut diff.writes);
        writes.extend(notices.into_iter().filter(|notice| self.refusal(notice).is_none()));
        self.state.unsaved.body |= diff.differs;
        self.state.body.immediate_outputs = if cursor.latest.is_some() { diff.outputs } else { Vec::new() };
        self.state.followed = fingerprint;
    }

    /// With no record, the immediate outputs are deleted.
    pub(super) fn immediate_diff(&self, record: Option<&Record>, previous: Option<&Record>, rewrites: bool) -> Diff {
        let scope = self.context.scope(self.rules, record, previous);
        let wanted = if record.is_some() { self.wants(true, &scope, 0).wanted } else { self.blanks(true, &scope) };
        let (body, message) = (&self.state.body, record.map(|record| &record.message));
        let author = self.context.author(self.rules, message, self.state.touched_ms);
        OutputGroup { old: &body.immediate_outputs, other: &body.outputs, is_one_of_two: true }
            .diff(wanted, rewrites, &author)
    }
}
