//! Dead letters, counted by cause.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

/// Causes that go on in more ways than this from a common start are taken to quote their records, and count as one.
const MAX_VARIANTS: usize = 12;
const MAX_GROUPS: usize = 200;

#[derive(Debug, Clone, Default, PartialEq, Serialize, JsonSchema)]
pub struct Causes {
    /// The most frequent first, and at most 200.
    pub causes: Vec<CauseCount>,
    pub total: u64,
    /// Letters whose record has no key, or could not be read. Erasing a key does not reach them.
    pub without_key: u64,
    /// False if only the oldest `total` letters have been counted so far.
    pub is_complete: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct CauseCount {
    pub cause: String,
    pub count: u64,
    /// `cause` is the common start of many causes, which differ in what they quote.
    pub is_prefix: bool,
}

pub fn group(counts: &BTreeMap<&str, u64>) -> Vec<CauseCount> {
    let (counts, mut groups) = (Vec::from_iter(counts.iter().map(|(cause, count)| (*cause, *count))), Vec::new());
    // Sorted causes with the same first `known` bytes.
    let mut open = vec![(&counts[..], 0)];
    while let Some((causes, known)) = open.pop() {
        let next_word = |cause: &str| word_end(cause, known);
        let variants: Vec<_> = causes.chunk_by(|a, b| a.0[..next_word(a.0)] == b.0[..next_word(b.0)]).collect();
        match causes {
            [(cause, count)] => groups.push(CauseCount { cause: cause.to_string(), count: *count, is_prefix: false }),
            [(first, _), ..] if known > 0 && variants.len() > MAX_VARIANTS => {
                let count = causes.iter().map(|(_, count)| count).sum();
                groups.push(CauseCount { cause: first[..known].into(), count, is_prefix: true });
            }
            _ => open.extend(variants.into_iter().map(|variant| (variant, next_word(variant[0].0)))),
        }
    }
    groups.sort_by(|a, b| b.count.cmp(&a.count).then_with(|| a.cause.cmp(&b.cause)));
    groups.truncate(MAX_GROUPS);
    groups
}

/// The end of the word that starts at `start`, with the space after it.
fn word_end(text: &str, start: usize) -> usize {
    text[start..].find(' ').map_or(text.len(), |length| start + length + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn causes_that_only_differ_in_what_they_quote_count_as_one() {
        let quoting: Vec<_> = (0..50).map(|id| format!("call a: 404 no user {id} here")).collect();
        let others = [("call a: 422 bad email", 7), ("call a: 422 bad phone", 3), ("call a: 422 bad", 2), ("", 1)];
        let groups = group(&quoting.iter().map(|cause| (cause.as_str(), 2)).chain(others).collect());
        let groups: Vec<_> = groups.iter().map(|it| (it.cause.as_str(), it.count, it.is_prefix)).collect();
        assert_eq!(groups[0], ("call a: 404 no user ", 100, true));
        assert_eq!(groups[1..], others.map(|(cause, count)| (cause, count, false)));
    }
}
