//! Where the job's values lie in Redis, and what they say.

use std::time::Duration;

use super::log::Fields;
use super::{Emails, Job, key_name};

/// The write that shows `x` holds `x * MEANINGS + meaning`.
pub const MEANINGS: i64 = 1000;
pub const NO_PREVIOUS: i64 = -1;

const GROUPS: usize = 5;

/// Where one value lies: a Redis key, and perhaps a field or a member of it.
#[derive(Debug, Clone)]
pub enum Place {
    String(String),
    Field(String, String),
    /// Its value is empty.
    Member(String, String),
    Score(String, String),
}

/// The sets that a record's key is a member of.
pub fn groups_of(fields: Fields) -> [bool; GROUPS] {
    std::array::from_fn(|group| [fields.b % 3, 3 + fields.x % 2].contains(&(group as i32)))
}

/// The answer to call `a`, which tells its request from every other.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stamp {
    /// The record that the request was made from.
    pub n: usize,
    pub definition: u32,
    pub answered: Duration,
}

impl Stamp {
    pub fn text(&self) -> String {
        format!("{}/{}/{}", self.n, self.definition, self.answered.as_nanos())
    }

    pub fn parse(text: &str) -> Self {
        let parts: Vec<u64> = text.split('/').map(|part| part.parse().expect(text)).collect();
        Self { n: parts[0] as usize, definition: parts[1] as u32, answered: Duration::from_nanos(parts[2]) }
    }
}

/// All that one key has in Redis at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct View {
    pub a: Option<Stamp>,
    pub c: Option<i64>,
    /// The write's name under rules of an even meaning, and its name under those of an odd one.
    pub x: [Option<i64>; 2],
    pub previous: Option<i64>,
    pub expiring: Option<i64>,
    pub immediate: Option<i64>,
    pub groups: [bool; GROUPS],
}

impl View {
    /// `values` are those of [`Job::places`].
    pub fn parse(values: &[Option<String>]) -> Self {
        let number = |at: usize| values[at].as_ref().map(|text| text.parse().expect(text));
        Self {
            a: values[0].as_deref().map(Stamp::parse),
            c: number(1),
            x: [number(2), number(3)],
            previous: number(4),
            expiring: number(5),
            immediate: number(6),
            groups: std::array::from_fn(|group| values.get(7 + group).is_some_and(Option::is_some)),
        }
    }

    /// The record's `x` and the rules' meaning, if exactly the name of that meaning has a value.
    pub fn x_and_meaning(&self) -> Option<(i32, u32)> {
        let (value, parity) = match self.x {
            [Some(value), None] => (value, 0),
            [None, Some(value)] => (value, 1),
            _ => return None,
        };
        (value % 2 == parity).then_some(((value / MEANINGS) as i32, (value % MEANINGS) as u32))
    }

    /// Whether the values that change together are all absent.
    pub fn is_empty(&self) -> bool {
        Self { immediate: None, ..*self } == Self::default()
    }
}

impl Job {
    pub fn places(&self, key: usize) -> Vec<Place> {
        let prefix = format!("job:{{{}}}", key_name(key));
        let string = |name: &str| Place::String(format!("{prefix}:{name}"));
        let value = |name: &str| match self.hash {
            true => Place::Field(prefix.clone(), name.into()),
            false => string(name),
        };
        let mut places = Vec::from(["a", "c", "x0", "x1", "previous"].map(value));
        places.push(if self.members { Place::Score("expiring".into(), key_name(key)) } else { string("expiring") });
        places.push(string("immediate"));
        if self.members {
            places.extend((0..GROUPS).map(|group| Place::Member(format!("group:{group}"), key_name(key))));
        }
        places
    }

    pub fn place_of_address(&self, email: usize) -> Place {
        match self.emails {
            Some(Emails::FieldsOfOneHash) => Place::Field("emails".into(), email.to_string()),
            Some(Emails::Strings) | None => Place::String(format!("email:{email}")),
        }
    }
}
