//! The text inside a [`Value`](super::Value).

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Below this size a copy costs less than the allocation that sharing needs.
const SHARED_FROM_BYTES: usize = 256;

/// Borrowed or owned text, like a `Cow`, that is cheap to clone at any size. It is stored as a plain string.
#[derive(Clone)]
pub enum Str<'a> {
    Borrowed(&'a str),
    Owned(CompactString),
    Shared(Arc<String>),
}

impl<'a> Str<'a> {
    pub fn into_static(self) -> Str<'static> {
        match self {
            Self::Borrowed(text) if text.len() < SHARED_FROM_BYTES => Str::Owned(text.into()),
            Self::Borrowed(text) => Str::Shared(Arc::new(text.into())),
            Self::Owned(text) => Str::Owned(text),
            Self::Shared(text) => Str::Shared(text),
        }
    }

    pub fn into_cow(self) -> Cow<'a, str> {
        match self {
            Self::Borrowed(text) => text.into(),
            Self::Owned(text) => text.into_string().into(),
            Self::Shared(text) => Arc::unwrap_or_clone(text).into(),
        }
    }
}

impl Deref for Str<'_> {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        match self {
            Self::Borrowed(text) => text,
            Self::Owned(text) => text,
            Self::Shared(text) => text,
        }
    }
}

impl<'a> From<&'a str> for Str<'a> {
    fn from(text: &'a str) -> Self {
        Self::Borrowed(text)
    }
}

impl<'a> From<&'a String> for Str<'a> {
    fn from(text: &'a String) -> Self {
        Self::Borrowed(text)
    }
}

impl From<String> for Str<'_> {
    fn from(text: String) -> Self {
        if text.len() < SHARED_FROM_BYTES {
            Self::Owned(CompactString::from_string_buffer(text))
        } else {
            Self::Shared(Arc::new(text))
        }
    }
}

impl<'a> From<Cow<'a, str>> for Str<'a> {
    fn from(text: Cow<'a, str>) -> Self {
        match text {
            Cow::Borrowed(text) => text.into(),
            Cow::Owned(text) => text.into(),
        }
    }
}

impl PartialEq for Str<'_> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl PartialEq<str> for Str<'_> {
    fn eq(&self, other: &str) -> bool {
        **self == *other
    }
}

impl PartialEq<&str> for Str<'_> {
    fn eq(&self, other: &&str) -> bool {
        **self == **other
    }
}

impl fmt::Debug for Str<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl Serialize for Str<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

impl<'de> Deserialize<'de> for Str<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::from)
    }
}
