//! What operators have commanded, as all instances share it in the store. Its JSON is part of the stored format.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::command::Command;
use super::mode;
use crate::flow::gate::Gate;
use crate::port::{CommandMark, Origin};
use crate::rules::spec::{Invalid, RulesSpec};
use crate::rules::{CompileContext, json};
use crate::state::order::{HighWaterMarks, Recency};
use crate::status::view::RulesVersion;

const HISTORY: usize = 20;
const EARLIER_FILES: usize = 100;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Document {
    /// Grows with each change.
    pub revision: u64,
    /// How many changes were made through the admin API, erasures included. Unlike control messages, those cannot be
    /// read again.
    #[serde(default)]
    pub api_changes: u64,
    /// With the reason.
    pub gate: Option<(Gate, String)>,
    /// Newest first.
    pub history: Vec<RulesVersion>,
    /// The versions that rollbacks return to, the next one first.
    undo: Vec<u64>,
    /// The file's rules, as they were last loaded.
    file_rules: Option<RulesSpec>,
    /// Digests of the files' rules before those, newest first.
    #[serde(default)]
    earlier_files: Vec<String>,
    /// The control messages applied: those that set the gate, that set the rules, and that were invalid.
    heard: [HighWaterMarks; 3],
}

pub enum FileRules {
    Current,
    /// They come from an instance of an earlier deploy, and must not undo a later one.
    Outdated,
}

fn digest(rules: &RulesSpec) -> String {
    format!("{:x}", json::digest(&serde_json::json!(rules).to_string()))
}

impl Document {
    pub fn set_gate(&mut self, gate: Gate, reason: String) {
        self.gate = Some((gate, reason));
    }

    pub fn set_rules(
        &mut self,
        rules: &RulesSpec,
        from: &str,
        context: &CompileContext,
        at: DateTime<Utc>,
    ) -> Result<(), Invalid> {
        let (_, mode) = mode::compile(rules, context, self.history.first())?;
        if self.history.first().is_none_or(|live| live.rules != *rules) {
            self.undo.splice(..0, self.history.first().map(|live| live.version));
            self.undo.truncate(HISTORY);
            let (coalesces, predates_coalescing) = (mode.coalescing.is_on, mode.predates_coalescing);
            self.add(RulesVersion {
                version: 0,
                at,
                from: from.into(),
                rules: rules.clone(),
                coalesces,
                predates_coalescing,
            });
        }
        Ok(())
    }

    fn add(&mut self, version: RulesVersion) {
        self.history.insert(0, RulesVersion { version: self.rules_version() + 1, ..version });
        self.history.truncate(HISTORY);
    }

    pub fn rules_version(&self) -> u64 {
        self.history.first().map_or(0, |live| live.version)
    }

    /// Puts the file's rules in force, unless they have been loaded before.
    pub fn load_file(
        &mut self,
        rules: &RulesSpec,
        context: &CompileContext,
        at: DateTime<Utc>,
    ) -> Result<FileRules, Invalid> {
        if self.file_rules.as_ref() == Some(rules) {
            // The rest of the file may have changed, such as its sinks.
            let live = self.history.first().filter(|live| live.rules == *rules);
            return live
                .map_or(Ok(()), |live| mode::compile(rules, context, Some(live)).map(drop))
                .map(|()| FileRules::Current);
        }
        let was_loaded = self.earlier_files.contains(&digest(rules))
            || self.history.iter().any(|version| version.from == "file" && version.rules == *rules);
        if was_loaded && self.history.first().is_some_and(|live| live.rules != *rules) {
            return Ok(FileRules::Outdated);
        }
        self.set_rules(rules, "file", context, at)?;
        self.earlier_files.splice(..0, self.file_rules.replace(rules.clone()).as_ref().map(digest));
        self.earlier_files.truncate(EARLIER_FILES);
        Ok(FileRules::Current)
    }

    /// Returns to version `to` as a new version, or without one undoes the latest change that is not undone yet. Tells
    /// whether the history reaches that far.
    pub fn roll_back(&mut self, to: Option<u64>, at: DateTime<Utc>) -> bool {
        let to = to.or(self.undo.first().copied());
        let Some(earlier) = self.history.iter().find(|kept| Some(kept.version) == to).cloned() else { return false };
        match self.undo.iter().position(|&version| version == earlier.version) {
            Some(at) => drop(self.undo.drain(..=at)),
            None => self.undo.insert(0, self.rules_version()),
        }
        self.add(RulesVersion { at, from: format!("rollback to version {}", earlier.version), ..earlier });
        true
    }

    /// Takes note of changes that the source knows of and the store has lost, and tells how many those are.
    pub fn reconcile(&mut self, mark: CommandMark) -> u64 {
        let lost = mark.count.saturating_sub(self.api_changes);
        self.api_changes += lost;
        if lost > 0 && !mark.is_open {
            self.set_gate(Gate::Paused, "Redis has gone back in time, and the gate was not ENABLED before".into());
        }
        lost
    }

    pub fn has_heard(&self, origin: &Origin) -> bool {
        self.heard.iter().any(|marks| marks.covers(origin))
    }

    /// Applies a control message that it has not heard, and returns what was wrong with it.
    pub fn hear(
        &mut self,
        origin: Origin,
        mut command: Command,
        context: &CompileContext,
        at: DateTime<Utc>,
    ) -> Option<String> {
        if let Some(Err(invalid)) =
            command.rules.as_ref().map(|rules| mode::compile(rules, context, self.history.first()))
        {
            command = Command::invalid(format!("its rules are invalid ({invalid})"));
        }
        // A queue can deliver an old message late, where a log's messages apply as they come.
        let mut is_current = |kind: usize| {
            let (marks, now_us) = (&mut self.heard[kind], at.timestamp_micros());
            let is_current = origin.log != Origin::UNORDERED || marks.recency(&origin, false, now_us) == Recency::Newer;
            if is_current {
                marks.advance(origin, now_us);
            }
            is_current
        };
        let gate = command.gate.filter(|_| is_current(0));
        let rules = command.rules.as_ref().filter(|_| is_current(1));
        if command.error.is_some() {
            is_current(2);
        }
        if let Some(gate) = gate {
            self.set_gate(gate, command.error.clone().unwrap_or_else(|| "set by a control message".into()));
        }
        let refused = rules.and_then(|rules| self.set_rules(rules, "topic", context, at).err());
        command.error.or(refused.map(|invalid| invalid.to_string()))
    }
}
