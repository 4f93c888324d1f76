//! What operators have commanded, as all instances share it in the store. Its JSON is part of the stored format.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::command::Command;
use crate::flow::gate::Gate;
use crate::port::{KeyName, Origin};
use crate::rules::order::{HighWaterMarks, Recency};
use crate::rules::spec::RulesSpec;
use crate::view::RulesVersion;

const HISTORY: usize = 20;
/// Instances look several times a second, so only the latest few requests to abandon can still be news.
const ABANDONED: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Document {
    /// Grows with each change.
    pub revision: u64,
    /// With the reason.
    pub gate: Option<(Gate, String)>,
    /// Newest first.
    pub history: Vec<RulesVersion>,
    /// The versions that rollbacks return to, the next one first.
    undo: Vec<u64>,
    /// The file's rules, as they were last loaded.
    file_rules: Option<RulesSpec>,
    /// The control messages applied: those that set the gate, that set the rules, and that were invalid.
    heard: [HighWaterMarks; 3],
    /// Each with the revision that it came after.
    pub abandoned: Vec<(u64, KeyName)>,
}

impl Document {
    pub fn set_gate(&mut self, gate: Gate, reason: String) {
        self.gate = Some((gate, reason));
    }

    pub fn set_rules(&mut self, rules: RulesSpec, from: &str, at: DateTime<Utc>) {
        if self.history.first().is_none_or(|live| live.rules != rules) {
            self.undo.splice(..0, self.history.first().map(|live| live.version));
            self.undo.truncate(HISTORY);
            self.add_version(rules, from.into(), at);
        }
    }

    fn add_version(&mut self, rules: RulesSpec, from: String, at: DateTime<Utc>) {
        self.history.insert(0, RulesVersion { version: self.rules_version() + 1, at, from, rules });
        self.history.truncate(HISTORY);
    }

    pub fn rules_version(&self) -> u64 {
        self.history.first().map_or(0, |live| live.version)
    }

    pub fn load_file(&mut self, rules: &RulesSpec, at: DateTime<Utc>) {
        if self.file_rules.as_ref() != Some(rules) {
            self.file_rules = Some(rules.clone());
            self.set_rules(rules.clone(), "file", at);
        }
    }

    /// Undoes the latest change that is not undone yet, as a new version. Tells whether the history reaches that far.
    pub fn roll_back(&mut self, at: DateTime<Utc>) -> bool {
        let Some(earlier) = self.history.iter().find(|kept| self.undo.first() == Some(&kept.version)) else {
            return false;
        };
        let from = format!("rollback to version {}", self.undo.remove(0));
        self.add_version(earlier.rules.clone(), from, at);
        true
    }

    pub fn abandon(&mut self, key: KeyName) {
        self.abandoned.insert(0, (self.revision, key));
        self.abandoned.truncate(ABANDONED);
    }

    pub fn has_heard(&self, origin: &Origin) -> bool {
        self.heard.iter().any(|order| matches!(order.place(origin, false), Recency::Latest | Recency::Seen))
    }

    /// Applies a control message that it has not heard.
    pub fn hear(&mut self, origin: Origin, command: &Command, at: DateTime<Utc>) {
        // A queue can deliver an old message late, where a log's messages apply as they come.
        let mut is_current = |kind: usize| {
            let is_current =
                origin.log != Origin::UNORDERED || self.heard[kind].place(&origin, false) == Recency::Newer;
            is_current.then(|| self.heard[kind].advance(origin)).is_some()
        };
        let (gate, rules) = (command.gate.filter(|_| is_current(0)), command.rules.as_ref().filter(|_| is_current(1)));
        if command.complaint.is_some() {
            is_current(2);
        }
        if let Some(gate) = gate {
            self.set_gate(gate, command.complaint.clone().unwrap_or_else(|| "set by a control message".into()));
        }
        if let Some(rules) = rules {
            self.set_rules(rules.clone(), "topic", at);
        }
    }
}
