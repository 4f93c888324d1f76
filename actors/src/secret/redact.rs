//! Takes secrets out of text that came from outside, such as an API's error page.
//!
//! Servers echo a secret escaped, encoded, in another letter case, or only in part (`sk-ab12****89yz`). So the text is
//! searched for fragments of each secret, both as it stands and with its escapes undone.

use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use foldhash::HashMap;
use percent_encoding::percent_decode_str;

use super::Secret;

/// A stretch of this many bytes of a secret is taken out wherever it stands.
const FRAGMENT: usize = 8;
/// So is a whole secret of at least this length.
const SHORTEST_WHOLE: usize = 6;
/// A secret's beginning or end is taken out from this length on, where it stands as a word. Anything shorter occurs
/// in every text.
const SHORTEST_WORD: usize = 4;
/// Enough for a percent-encoded URL inside JSON inside HTML.
const ESCAPE_LAYERS: usize = 3;
const MASK: &str = "***";

/// What a secret is replaced with.
type Label = Arc<str>;

#[derive(Clone, Default)]
pub struct Redactor {
    anywhere: HashMap<Vec<u8>, Label>,
    words: HashMap<Vec<u8>, Label>,
}

impl Redactor {
    /// Replaces what each `${...}` put into this setting with the reference itself.
    pub fn add_references(&mut self, setting: &Secret) {
        for part in &setting.parts {
            if let Some(reference) = &part.reference {
                // A URL's scheme is no secret, and would blank out every other URL's.
                let text = part.text.split_once("://").map_or(part.text.as_str(), |(_, rest)| rest);
                self.add_labelled(text, reference.as_str().into());
            }
        }
    }

    /// Replaces this text with `***`.
    pub fn add(&mut self, secret: &str) {
        self.add_labelled(secret, MASK.into());
    }

    fn add_labelled(&mut self, secret: &str, label: Label) {
        let add = |to: &mut HashMap<Vec<u8>, Label>, text: &[u8]| {
            to.entry(fold(text)).or_insert_with(|| label.clone());
        };
        for plain in [secret.as_bytes(), &percent_decode_str(secret).collect::<Vec<u8>>()] {
            if (SHORTEST_WHOLE..FRAGMENT).contains(&plain.len()) {
                add(&mut self.anywhere, plain);
            }
            for length in SHORTEST_WORD..FRAGMENT.min(plain.len() + 1) {
                add(&mut self.words, &plain[..length]);
                add(&mut self.words, &plain[plain.len() - length..]);
            }
            for form in encodings(plain) {
                form.windows(FRAGMENT).for_each(|fragment| add(&mut self.anywhere, fragment));
            }
        }
    }

    pub fn redact(&self, text: &str) -> String {
        let mut labels: Vec<Option<&Label>> = vec![None; text.len()];
        let mut layer = Layer { bytes: fold(text.as_bytes()), starts: (0..=text.len()).collect() };
        for _ in 0..=ESCAPE_LAYERS {
            for (found, label) in self.find(&layer.bytes) {
                for slot in &mut labels[layer.starts[found.start]..layer.starts[found.end]] {
                    slot.get_or_insert(label);
                }
            }
            let unescaped = layer.unescaped();
            if unescaped.bytes.len() == layer.bytes.len() {
                break;
            }
            layer = unescaped;
        }
        let (mut redacted, mut is_inside) = (String::new(), false);
        for (at, character) in text.char_indices() {
            let label = labels[at..at + character.len_utf8()].iter().find_map(|label| *label);
            match label {
                None => redacted.push(character),
                Some(label) if !is_inside => redacted.push_str(label),
                Some(_) => {}
            }
            is_inside = label.is_some();
        }
        redacted
    }

    /// Redacts each string in a JSON text, and leaves the rest of the text exactly as it is.
    pub fn redact_json(&self, mut json: &str) -> String {
        let mut redacted = String::new();
        while let Some(quote) = json.find('"') {
            let mut strings = serde_json::Deserializer::from_str(&json[quote..]).into_iter::<String>();
            let Some(Ok(string)) = strings.next() else { return redacted + &self.redact(json) };
            redacted.push_str(&json[..quote]);
            redacted.push_str(&serde_json::Value::from(self.redact(&string)).to_string());
            json = &json[quote + strings.byte_offset()..];
        }
        redacted + json
    }

    fn find<'a>(&'a self, text: &[u8]) -> Vec<(Range<usize>, &'a Label)> {
        // Some servers hide the middle of a key behind `x`s.
        let ends_word = |neighbours: &[u8], next: Option<&u8>| {
            neighbours == b"xxx" || next.is_none_or(|byte| !byte.is_ascii_alphanumeric())
        };
        let mut found = Vec::new();
        for start in 0..text.len() {
            let before = &text[start.saturating_sub(3)..start];
            for end in start + SHORTEST_WORD..=text.len().min(start + FRAGMENT) {
                let after = &text[end..text.len().min(end + 3)];
                let is_word = ends_word(before, before.last()) && ends_word(after, after.first());
                let label = match self.anywhere.get(&text[start..end]) {
                    None if is_word => self.words.get(&text[start..end]),
                    label => label,
                };
                found.extend(label.map(|label| (start..end, label)));
            }
        }
        found
    }
}

/// Makes the letter cases equal, and a space equal to the `+` that a form has for it.
fn fold(text: &[u8]) -> Vec<u8> {
    text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte.to_ascii_lowercase() }).collect()
}

/// The secret itself, in hexadecimal, and in base64 at each of the three places that it can have in a longer text.
fn encodings(secret: &[u8]) -> Vec<Vec<u8>> {
    let mut forms = vec![secret.to_vec(), secret.iter().flat_map(|byte| format!("{byte:02x}").into_bytes()).collect()];
    for rest in (0..3).filter_map(|skipped| secret.get(skipped..)) {
        forms.extend([BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD].map(|base64| base64.encode(rest).into_bytes()));
    }
    forms
}

/// The text in folded form, with some of its escapes undone.
struct Layer {
    bytes: Vec<u8>,
    /// Where each byte begins in the original text, and then where that ends.
    starts: Vec<usize>,
}

impl Layer {
    fn unescaped(&self) -> Self {
        let (mut bytes, mut starts, mut at) = (Vec::new(), Vec::new(), 0);
        while at < self.bytes.len() {
            let length = match (percent_escape(&self.bytes[at..]), character_escape(&self.bytes[at..])) {
                (Some(byte), _) => {
                    bytes.push(byte);
                    3
                }
                (None, Some((character, length))) => {
                    bytes.extend(character.encode_utf8(&mut [0; 4]).bytes());
                    length
                }
                (None, None) => {
                    bytes.push(self.bytes[at]);
                    1
                }
            };
            starts.resize(bytes.len(), self.starts[at]);
            at += length;
        }
        starts.push(self.starts[at]);
        Self { bytes: fold(&bytes), starts }
    }
}

fn number(digits: &[u8], radix: u32) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

fn percent_escape(text: &[u8]) -> Option<u8> {
    number(text.strip_prefix(b"%")?.get(..2)?, 16)?.try_into().ok()
}

/// The character that a backslash escape or an HTML entity at the start of `text` stands for, and the escape's length.
fn character_escape(text: &[u8]) -> Option<(char, usize)> {
    let coded = |digits, radix| char::from_u32(number(digits, radix)?);
    match text {
        [b'\\', b'u', digits @ ..] => Some((coded(digits.get(..4)?, 16)?, 6)),
        [b'\\', b'x', digits @ ..] => Some((coded(digits.get(..2)?, 16)?, 4)),
        [b'\\', b'n' | b'r' | b't', ..] => Some((' ', 2)),
        [b'\\', sign, ..] if sign.is_ascii_punctuation() => Some((char::from(*sign), 2)),
        [b'&', rest @ ..] => {
            let name = &rest[..rest.iter().take(10).position(|&byte| byte == b';')?];
            let character = match name {
                b"amp" => '&',
                b"lt" => '<',
                b"gt" => '>',
                b"quot" => '"',
                b"apos" => '\'',
                [b'#', b'x', digits @ ..] => coded(digits, 16)?,
                [b'#', digits @ ..] => coded(digits, 10)?,
                _ => return None,
            };
            Some((character, name.len() + 2))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

    use super::*;
    use crate::secret::Part;

    fn redact(secret: &str, text: &str) -> String {
        let mut redactor = Redactor::default();
        redactor.add(secret);
        redactor.redact(text)
    }

    #[test]
    fn a_secret_is_found_in_its_usual_encodings() {
        let secret = "a/B+c é&d\"e<f=";
        let percent = utf8_percent_encode(secret, NON_ALPHANUMERIC).to_string();
        for echo in [
            secret,
            &percent,
            &percent.replace("%20", "+").to_lowercase(),
            &percent.replace('%', "%25"),
            r#"a\/B+c \u00e9&d\"e\u003cf="#,
            r#"a\\\/B+c \\u00e9&d\\\"e<f="#,
            "a&#x2F;B&#43;c é&amp;d&quot;e&lt;f=",
            "A/B+C é&D\"E<F=",
            BASE64_STANDARD.encode(secret).trim_end_matches('='),
        ] {
            assert_eq!(redact(secret, &format!("bad key [{echo}]!")), "bad key [***]!", "{echo}");
        }
        for user in ["a", "ab", "abc"] {
            let left = redact(secret, &BASE64_STANDARD.encode(format!("{user}:{secret}")));
            assert!(left.contains("***") && left.len() < 16, "{left}");
        }
    }

    #[test]
    fn an_echo_of_a_part_is_found() {
        let secret = "sk-Ab12Cd34Ef56Gh78Ij90";
        for (echo, left) in [
            ("key sk-Ab12Cd3*******Ij90.", "key *************."),
            ("key sk-A…Ij90", "key ***…***"),
            ("key sk-Ab1xxxxxxxx8Ij90", "key ***xxxxxxxx***"),
            ("the key ending in Ij90 is revoked", "the key ending in *** is revoked"),
            ("near 'd34Ef56Gh7'", "near '***'"),
        ] {
            assert_eq!(redact(secret, echo), left);
        }
    }

    #[test]
    fn other_text_is_left_alone() {
        let text = "100% of \\u12 &tests; in the contest failed: é\\";
        assert_eq!([redact("test", text), redact("in", text), redact("", text)], [text; 3]);
    }

    #[test]
    fn a_substituted_value_gives_way_to_its_reference() {
        let token = Part { reference: Some("${TOKEN}".into()), ..Part::literal("123:abcdef") };
        let mut redactor = Redactor::default();
        redactor.add_references(&Secret::from_parts(vec![Part::literal("https://example.org/bot"), token]));
        assert_eq!(redactor.redact("no example.org/bot123%3Aabcdef/send"), "no example.org/bot${TOKEN}/send");
    }

    #[test]
    fn json_stays_json() {
        let mut redactor = Redactor::default();
        redactor.add("12345678\"9");
        let json = r#"{"a": ["key 12345678\"9", 123456789012345678901234.50]}"#;
        assert_eq!(redactor.redact_json(json), r#"{"a": ["key ***", 123456789012345678901234.50]}"#);
    }

    #[test]
    fn no_text_hides_a_secret_or_causes_a_panic() {
        let mut random = fastrand::Rng::with_seed(5);
        let pieces = ["%", "%4", "\\", "\\u00", "&#", "&", ";", "é", "😀", "x", "1", "a", " ", "+"];
        let mut text = |length| (0..length).map(|_| random.choice(pieces).unwrap()).collect::<String>();
        for _ in 0..2000 {
            let secret = text(8);
            assert!(!redact(&secret, &[text(5), secret.clone(), text(5)].concat()).contains(&secret), "{secret}");
        }
    }
}
