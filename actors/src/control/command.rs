//! What a control message asks for.

use serde::Deserialize;

use crate::flow::gate::Gate;
use crate::rules::MAX_RULES_BYTES;
use crate::rules::spec::RulesSpec;

const MAX_MESSAGE_BYTES: usize = 4 * MAX_RULES_BYTES;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Command {
    pub gate: Option<Gate>,
    pub rules: Option<RulesSpec>,
    /// What was wrong with the message.
    pub error: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Object {
    state: Option<String>,
    rules: Option<RulesSpec>,
}

impl Command {
    pub fn invalid(why: impl std::fmt::Display) -> Self {
        Self { error: Some(format!("{why}, and changes nothing")), ..Self::default() }
    }

    /// A mistyped stop must stop and lose nothing, so an unknown word pauses.
    fn word(word: &str) -> Self {
        let gate = Gate::from_word(word);
        let unknown = || format!("`{:.40}` is not ENABLED, PAUSED or DISABLED, so the gate pauses", word);
        Self { gate: gate.or(Some(Gate::Paused)), rules: None, error: gate.is_none().then(unknown) }
    }

    pub fn parse(payload: &[u8]) -> Self {
        if payload.len() > MAX_MESSAGE_BYTES {
            return Self::invalid(format!("it is longer than {MAX_MESSAGE_BYTES} bytes"));
        }
        let text = String::from_utf8_lossy(payload);
        let text = text.trim_start_matches('\u{feff}').trim();
        if !text.starts_with('{') {
            let word = serde_json::from_str(text).unwrap_or_else(|_| text.to_owned());
            return if word.trim().is_empty() { Self::invalid("it is empty") } else { Self::word(&word) };
        }
        match serde_json::from_str(text) {
            Ok(Object { state: None, rules: None }) => Self::invalid("it has neither `state` nor `rules`"),
            Ok(Object { state, rules }) => match state.as_deref().map(Self::word).unwrap_or_default() {
                mistyped @ Self { error: Some(_), .. } => mistyped,
                command => Self { rules, ..command },
            },
            Err(error) => Self::invalid(format!("it is not a valid command ({error})")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> (Option<Gate>, bool, bool) {
        let command = Command::parse(text.as_bytes());
        (command.gate, command.rules.is_some(), command.error.is_some())
    }

    #[test]
    fn words_and_objects() {
        for text in ["ENABLED", "\u{feff} enabled\r\n", r#""Enabled""#, r#"{"state": "enabled"}"#] {
            assert_eq!(parse(text), (Some(Gate::Enabled), false, false), "{text}");
        }
        for text in ["DISABELD", "WAITING", "[1]", r#"{"state": "stop", "rules": {}}"#] {
            assert_eq!(parse(text), (Some(Gate::Paused), false, true), "{text}");
        }
        for text in
            ["", " \n", r#""""#, "{}", "{", r#"{"sate": "PAUSED"}"#, r#"{"state": "PAUSED", "rules": {"wach": []}}"#]
        {
            assert_eq!(parse(text), (None, false, true), "{text}");
        }
        assert_eq!(parse(r#"{"state": "DISABLED", "rules": {"watch": ["a"]}}"#), (Some(Gate::Disabled), true, false));
    }
}
