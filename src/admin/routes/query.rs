//! Parameters that several routes take.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Failure, Outcome};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

/// A parameter that needs no value.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Flag {
    #[serde(alias = "", alias = "1")]
    True,
    #[serde(alias = "0")]
    False,
}

pub fn bounded(name: &str, number: usize, max: usize) -> Outcome<usize> {
    if (1..=max).contains(&number) {
        Ok(number)
    } else {
        Err(Failure::bad_request(format!("`{name}` must be from 1 to {max}")))
    }
}

pub fn page_size(limit: Option<usize>) -> Outcome<usize> {
    bounded("limit", limit.unwrap_or(DEFAULT_PAGE), MAX_PAGE)
}
