//! Which key a message belongs to.

use super::expr::path::message_key;
use super::expr::{Compiler, Expr, Root, Scope};
use super::message::{KeyName, Message};
use super::record::{Fields, Record};
use super::spec::Invalid;
use super::value::Value;

pub const MAX_KEY_BYTES: usize = 4096;

#[derive(Debug, Clone)]
pub struct KeyRule {
    expr: Option<Expr>,
    /// Rules start from these, so that one scan serves both.
    pub(super) fields: Fields,
    reads_record: bool,
}

pub enum NoKey {
    /// Rules that need no key take such a record all the same.
    Absent(String),
    Unusable(String),
}

impl KeyRule {
    /// With no expression, the key is the message's own.
    pub fn compile(source: Option<&str>) -> Result<Self, Invalid> {
        let mut compiler = Compiler::default();
        let expr = source.map(|source| compiler.compile(source, &[Root::Record, Root::Message])).transpose();
        let expr = expr.map_err(|message| Invalid::new(&["source", "key"], message))?;
        let reads_record = expr.iter().flat_map(|expr| &expr.reads).any(|path| path.root == Root::Record);
        Ok(Self { expr, fields: compiler.fields, reads_record })
    }

    /// Whether it depends on the message's key alone, so that Kafka's partitioning keeps a key together.
    pub fn is_from_message_key(&self) -> bool {
        self.expr.as_ref().is_none_or(|expr| {
            let mut reads = expr.reads.iter().peekable();
            reads.peek().is_some() && reads.all(|path| path.root == Root::Message && path.first_field() == Some("key"))
        })
    }

    pub fn reads_record(&self) -> bool {
        self.reads_record
    }

    /// Whether `expr` gives the whole key: it is `key`, or the very path that the key is taken from.
    pub(super) fn is_given_by(&self, expr: &Expr) -> bool {
        let own = self.expr.as_ref().and_then(Expr::as_path);
        expr.as_path().is_some_and(|path| path.root == Root::Key || Some(path) == own)
    }

    /// For a bare record and a key taken from the record, this is the message's key, unless it tells what it deletes.
    #[inline]
    pub fn key(&self, record: &Record) -> Result<KeyName, NoKey> {
        if let Some(deleted) = record.message.extra.as_ref().and_then(|extra| extra.deleted.as_ref())
            && self.reads_record
            && record.json().is_none()
        {
            let mut former = Record::bare(Message { payload: Some(deleted.clone().into()), ..record.message.clone() });
            former.parse(&self.fields).map_err(NoKey::Unusable)?;
            return self.key(&former);
        }
        let expr = self.expr.as_ref().filter(|_| !self.reads_record || record.json().is_some());
        let value = match expr {
            None => message_key(&record.message),
            Some(expr) => {
                expr.eval(&Scope { record: Some(record), ..Scope::default() }).map_err(|error| match error {
                    super::expr::EvalError::Missing(_) => NoKey::Absent(error.to_string()),
                    other => NoKey::Unusable(other.to_string()),
                })?
            }
        };
        name(value, expr.is_some())
    }

    /// The same from a record's top-level fields, by slot. `None` also where the key is more than a path.
    #[inline]
    pub(super) fn key_among<'a>(
        &self,
        message: &'a Message,
        fields: impl FnOnce(usize) -> Option<&'a str>,
    ) -> Option<KeyName> {
        match &self.expr {
            None => name(message_key(message), false).ok(),
            Some(expr) => name(expr.as_path()?.find_among(fields)?, true).ok(),
        }
    }

    /// Whether [`KeyRule::key_among`] can find it.
    pub(super) fn is_plain(&self) -> bool {
        self.expr.as_ref().is_none_or(|expr| expr.as_path().is_some_and(|path| path.root == Root::Record))
    }

    /// The key under which the engine will handle `message`, if any.
    pub fn key_of(&self, message: &Message) -> Option<KeyName> {
        let mut record = Record::bare(message.clone());
        if self.reads_record && message.payload.is_some() {
            record.parse(&self.fields).ok()?;
        }
        self.key(&record).ok()
    }
}

#[inline]
fn name(value: Value<'_>, is_from_expression: bool) -> Result<KeyName, NoKey> {
    if value.is_null() {
        return Err(NoKey::Absent(if is_from_expression { "it is null" } else { "the message has none" }.into()));
    }
    // A binary message key, such as a Java long, is named by its hex digits. Base64 would let `key` hold slashes.
    let text = match value {
        Value::Bytes(bytes) => bytes.iter().fold(String::from("0x"), |hex, byte| hex + &format!("{byte:02x}")).into(),
        Value::Json(ref json) if is_from_expression && json.starts_with(['{', '[']) => {
            return Err(NoKey::Unusable(format!("it is {}, not a string, number or boolean", value.kind())));
        }
        other => other.into_text(),
    };
    if text.len() > MAX_KEY_BYTES {
        return Err(NoKey::Unusable(format!("it is longer than {MAX_KEY_BYTES} bytes")));
    }
    Ok(KeyName::from(&*text))
}
