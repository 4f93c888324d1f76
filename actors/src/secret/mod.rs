//! Settings that must stay out of logs and errors, and that may be replaced while the program runs.

mod redact;

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use schemars::JsonSchema;
use serde::de::{Error, Unexpected};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

pub use redact::Redactor;

/// Text that must appear in no log, error or reply.
///
/// It is deserialized from a string, or from the list of [`Part`]s that a string with `${...}` references stands for.
#[derive(Clone, Default, PartialEq, Eq, JsonSchema)]
#[schemars(with = "String", inline)]
pub struct Secret {
    text: String,
    parts: Vec<Part>,
}

/// A stretch of a setting's text.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub text: String,
    /// The `${...}` that gave the text. `None` for text that stands in the configuration itself.
    pub reference: Option<String>,
    /// The file that the text was read from.
    pub file: Option<PathBuf>,
}

impl Part {
    pub fn literal(text: &str) -> Self {
        Self { text: text.into(), reference: None, file: None }
    }
}

impl Secret {
    pub fn from_parts(parts: Vec<Part>) -> Self {
        Self { text: parts.iter().map(|part| part.text.as_str()).collect(), parts }
    }

    pub fn expose(&self) -> &str {
        &self.text
    }

    /// The text as the configuration has it, with each reference in place of its value.
    pub fn as_written(&self) -> String {
        self.parts.iter().map(|part| part.reference.as_deref().unwrap_or(&part.text)).collect()
    }

    pub fn has_files(&self) -> bool {
        self.parts.iter().any(|part| part.file.is_some())
    }

    /// Reads its files again, and tells whether the text changed. A file that is missing or empty is taken to be in
    /// the middle of its replacement, and keeps its last text.
    pub fn reload(&mut self) -> bool {
        let mut parts = self.parts.clone();
        for part in &mut parts {
            if let Some(Ok(text)) = part.file.as_deref().map(read_file)
                && !text.is_empty()
            {
                part.text = text;
            }
        }
        let has_changed = parts != self.parts;
        *self = Self::from_parts(parts);
        has_changed
    }

    /// A copy with what its files hold now.
    pub fn current(&self) -> Self {
        let mut current = self.clone();
        current.reload();
        current
    }
}

/// What `${file:PATH}` gives: the file's text, without a byte order mark or white space at its ends.
pub fn read_file(path: &Path) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(&fs::read(path)?) {
        (text, _, false) => Ok(text.trim().into()),
        (_, _, true) => Err(io::Error::new(io::ErrorKind::InvalidData, "it is not text")),
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self::from_parts(vec![Part::literal(text)])
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(text.as_str().into()),
            other => match serde_json::from_value::<Vec<Part>>(other) {
                Ok(parts) if !parts.is_empty() => Ok(Self::from_parts(parts)),
                _ => Err(D::Error::invalid_type(Unexpected::Other("another kind of value"), &"a string")),
            },
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
