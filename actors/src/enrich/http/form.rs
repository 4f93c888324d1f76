//! Makes a request's body agree with the `Content-Type` that its endpoint or call declares.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::value::RawValue;
use url::form_urlencoded::Serializer;

use crate::rules::request::Encoding;

pub(super) fn is_form(content_type: &str) -> bool {
    has_essence(content_type, Encoding::Form.content_type())
}

fn has_essence(content_type: &str, essence: &str) -> bool {
    content_type.split(';').next().is_some_and(|declared| declared.trim().eq_ignore_ascii_case(essence))
}

/// What to send in place of a JSON body, if its declared type is a form's.
pub(super) fn recode(json: &[u8], content_type: &str) -> Result<Option<Bytes>, String> {
    if has_essence(content_type, "multipart/form-data") {
        return Err("a multipart body must be given as bytes; for a plain form, use the call's `form`".into());
    }
    if !is_form(content_type) {
        return Ok(None);
    }
    if let Ok(encoded) = serde_json::from_slice::<String>(json) {
        return Ok(Some(encoded.into()));
    }
    let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(json)
        .map_err(|_| "the Content-Type is a form's, so `body` must be a map; or use the call's `form`")?;
    let mut form = Serializer::new(String::new());
    for (name, value) in fields {
        for item in serde_json::from_str(value.get()).unwrap_or_else(|_| vec![value]) {
            match item.get() {
                "null" => {}
                nested if nested.starts_with(['{', '[']) => {
                    return Err(format!("the form's field {name:?} is nested, which a form cannot be"));
                }
                scalar => {
                    form.append_pair(&name, &serde_json::from_str(scalar).unwrap_or_else(|_| scalar.to_owned()));
                }
            }
        }
    }
    Ok(Some(form.finish().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_never_goes_out_under_a_forms_type() {
        let as_form = |json: &str| recode(json.as_bytes(), "Application/X-WWW-Form-Urlencoded; charset=utf-8");
        let json = r#"{"a": "salt & pepper", "b": [1.50, true], "c": null, "d": 12345678901234567890123}"#;
        assert_eq!(as_form(json).unwrap().unwrap(), "a=salt+%26+pepper&b=1.50&b=true&d=12345678901234567890123");
        assert_eq!(as_form(r#""a=1&b=2""#).unwrap().unwrap(), "a=1&b=2");
        assert!(as_form(r#"{"a": {"b": 1}}"#).unwrap_err().contains("\"a\" is nested"));
        assert!(as_form("[1]").unwrap_err().contains("must be a map"));
        assert!(recode(b"{}", "multipart/form-data; boundary=a").unwrap_err().contains("bytes"));
        assert_eq!(recode(b"{}", "application/vnd.api+json"), Ok(None));
    }
}
