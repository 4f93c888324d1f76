//! An Avro datum as JSON, by its writer's schema.

use chrono::{DateTime, NaiveDate, NaiveTime};
use serde_json::json;

use super::super::decimal;
use super::Fault;
use super::avro_schema::{Node, Plan};
use super::transcode::{Input, NANOS_PER_SECOND, Output, text};

impl Plan {
    pub fn transcode(&self, mut input: Input<'_>, out: &mut Output) -> Result<(), Fault> {
        // Confluent's serializers send a value that is just `bytes` as it is, with no length before it.
        let whole = Node::Bytes(Some(input.0.len()));
        self.value(if let Node::Bytes(None) = self.root { &whole } else { &self.root }, &mut input, out)?;
        if input.0.is_empty() { Ok(()) } else { Err(format!("{} bytes are left over", input.0.len())) }
    }

    fn value(&self, node: &Node, input: &mut Input<'_>, out: &mut Output) -> Result<(), Fault> {
        match node {
            Node::Null => out.raw(b"null"),
            Node::Boolean => out.value(input.array()? != [0]),
            Node::Integer => out.value(input.zigzag()?),
            Node::Float => out.float(f32::from_le_bytes(input.array()?)),
            Node::Double => out.float(f64::from_le_bytes(input.array()?)),
            Node::Text => out.value(text(bytes(input, None)?)?),
            Node::Bytes(size) => out.base64(bytes(input, *size)?),
            Node::Uuid(size) => out.quoted(uuid::Uuid::from_slice(bytes(input, *size)?).map_err(|_| "a bad UUID")?),
            Node::Decimal { size, scale } => decimal::write(&mut out.bytes, bytes(input, *size)?, *scale)?,
            Node::BigDecimal => {
                let mut inner = Input(bytes(input, None)?);
                decimal::write(&mut out.bytes, bytes(&mut inner, None)?, inner.zigzag()?)?;
            }
            Node::VariableDecimal => {
                let scale = input.zigzag()?;
                decimal::write(&mut out.bytes, bytes(input, None)?, scale)?;
            }
            Node::Date | Node::Time { .. } | Node::Instant { .. } => {
                let number = input.zigzag()?;
                // Databases send "infinity" as a number that no calendar holds.
                write_temporal(node, number, out).unwrap_or_else(|| out.value(number));
            }
            Node::Duration => {
                let mut part = || input.array().map(u32::from_le_bytes);
                out.value(json!({"months": part()?, "days": part()?, "milliseconds": part()?}));
            }
            Node::Enum(symbols) => out.value(choose(symbols, input)?),
            Node::Union(branches) => self.value(choose(branches, input)?, input, out)?,
            Node::Array(item) => self.blocks(item, *b"[]", input, out)?,
            Node::Map(item) => self.blocks(item, *b"{}", input, out)?,
            Node::Record(fields) => {
                out.open(b'{')?;
                for (label, field) in fields {
                    out.raw(label);
                    self.value(field, input, out)?;
                    out.comma()?;
                }
                out.close(b'}');
            }
            Node::Named(index) => self.value(&self.named[*index], input, out)?,
        }
        Ok(())
    }

    fn blocks(
        &self,
        item: &Node,
        [open, close]: [u8; 2],
        input: &mut Input<'_>,
        out: &mut Output,
    ) -> Result<(), Fault> {
        out.open(open)?;
        loop {
            let count = input.zigzag()?;
            if count == 0 {
                out.close(close);
                return Ok(());
            }
            if count < 0 {
                // The block's size in bytes, for readers that skip it.
                input.zigzag()?;
            }
            for _ in 0..count.unsigned_abs() {
                if open == b'{' {
                    self.value(&Node::Text, input, out)?;
                    out.raw(b":");
                }
                self.value(item, input, out)?;
                out.comma()?;
            }
        }
    }
}

fn bytes<'a>(input: &mut Input<'a>, size: Option<usize>) -> Result<&'a [u8], Fault> {
    match size {
        Some(size) => input.take(size),
        None => input.zigzag().and_then(|length| input.take(length)),
    }
}

fn choose<'a, T>(choices: &'a [T], input: &mut Input<'_>) -> Result<&'a T, Fault> {
    let index = input.zigzag()?;
    let choice = usize::try_from(index).ok().and_then(|index| choices.get(index));
    choice.ok_or_else(|| format!("a union or an enum has no choice {index}"))
}

fn write_temporal(node: &Node, number: i64, out: &mut Output) -> Option<()> {
    let split = |per_second: i64| {
        (number.div_euclid(per_second), (number.rem_euclid(per_second) * (NANOS_PER_SECOND / per_second)) as u32)
    };
    match *node {
        Node::Instant { per_second, zoned } => {
            let (seconds, nanos) = split(per_second);
            out.instant(DateTime::from_timestamp(seconds, nanos)?, zoned);
        }
        Node::Time { per_second } => {
            let (seconds, nanos) = split(per_second);
            out.quoted(NaiveTime::from_num_seconds_from_midnight_opt(seconds.try_into().ok()?, nanos)?);
        }
        _ => out.quoted(NaiveDate::from_epoch_days(number.try_into().ok()?)?),
    }
    Some(())
}
