//! Text with `{{expression}}` holes.

use std::borrow::Cow;

use compact_str::CompactString;

use super::expr::{Compiler, EvalError, Expr, Path, Root, Scope};

#[derive(Debug, Clone)]
pub struct Template {
    /// The text before each hole, and the hole.
    holes: Vec<(String, Expr)>,
    tail: String,
}

impl Template {
    pub fn compile(source: &str, compiler: &mut Compiler, roots: &[Root]) -> Result<Self, String> {
        let (mut holes, mut rest) = (Vec::new(), source);
        while let Some(open) = rest.find("{{") {
            // In `{{{key}}}` the first brace is text, which makes a Redis hash tag.
            let start = open + rest[open..].bytes().take_while(|&byte| byte == b'{').count();
            let length = hole_length(&rest[start..]).ok_or("a `{{` has no `}}`")?;
            holes.push((rest[..start - 2].to_owned(), compiler.compile(&rest[start..start + length], roots)?));
            rest = &rest[start + length + 2..];
        }
        Ok(Self { holes, tail: rest.into() })
    }

    pub fn has_holes(&self) -> bool {
        !self.holes.is_empty()
    }

    pub fn holes(&self) -> impl Iterator<Item = &Expr> {
        self.holes.iter().map(|(_, hole)| hole)
    }

    /// The text around the holes.
    pub fn literals(&self) -> impl Iterator<Item = &str> {
        self.holes.iter().map(|(text, _)| text.as_str()).chain([self.tail.as_str()])
    }

    pub fn reads(&self) -> impl Iterator<Item = &Path> {
        self.holes.iter().flat_map(|(_, hole)| &hole.reads)
    }

    /// Whether the first `{...}` of whatever it renders is exactly the key.
    pub fn is_tagged_by_key(&self) -> bool {
        let Some((before, hole)) = self.holes.first() else { return false };
        before.find('{').is_some_and(|at| at + 1 == before.len())
            && hole.as_path().is_some_and(|path| path.root == Root::Key)
            && self.literals().nth(1).is_some_and(|after| after.starts_with('}'))
    }

    pub fn render(&self, scope: &Scope<'_>) -> Result<CompactString, EvalError> {
        self.render_with(scope, |out, text| out.push_str(&text))
    }

    /// `push` appends each hole's text.
    pub fn render_with(
        &self,
        scope: &Scope<'_>,
        push: impl Fn(&mut CompactString, Cow<'_, str>),
    ) -> Result<CompactString, EvalError> {
        let mut out = CompactString::default();
        for (text, hole) in &self.holes {
            out.push_str(text);
            let value = hole.eval(scope)?;
            if value.is_null() {
                let name = hole.as_path().map_or("a hole".into(), |path| format!("`{path}`"));
                return Err(EvalError::Other(format!("{name} is null")));
            }
            push(&mut out, value.into_text());
        }
        out.push_str(&self.tail);
        Ok(out)
    }
}

/// The bytes up to the first `}}` that is outside the expression's own strings and braces.
fn hole_length(text: &str) -> Option<usize> {
    let (bytes, mut at, mut depth) = (text.as_bytes(), 0, 0usize);
    loop {
        match bytes[at..] {
            [] => return None,
            [b'\'' | b'"' | b'`', ..] => at = string_end(bytes, at)? - 1,
            [b'{', ..] => depth += 1,
            [b'}', ..] if depth > 0 => depth -= 1,
            [b'}', b'}', ..] => return Some(at),
            _ => {}
        }
        at += 1;
    }
}

/// Where the CEL string whose quote is at `open` ends. Its quotes may be tripled, and after `r` it has no escapes.
fn string_end(bytes: &[u8], open: usize) -> Option<usize> {
    let quote = &bytes[open..open + if bytes[open..].starts_with(&[bytes[open]; 3]) { 3 } else { 1 }];
    let is_raw = matches!(bytes[..open], [.., b'r' | b'R']);
    let mut at = open + quote.len();
    while !bytes.get(at..)?.starts_with(quote) {
        at += if bytes.get(at)? == &b'\\' && !is_raw { 2 } else { 1 };
    }
    Some(at + quote.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compile(source: &str) -> Result<Template, String> {
        Template::compile(source, &mut Compiler::default(), &[Root::Key])
    }

    fn render(source: &str) -> Result<String, String> {
        compile(source)?
            .render(&Scope { key: Some("red"), ..Scope::default() })
            .map(String::from)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn holes_end_outside_strings_and_maps() {
        assert_eq!(render("a:{{key}}:{{ 1 + 1 }}").unwrap(), "a:red:2");
        assert_eq!(render("a:{{{key}}}:b").unwrap(), "a:{red}:b");
        assert_eq!(render("{{ '}}' + key }}|{{ {'a': {'b': key}}}}").unwrap(), r#"}}red|{"a":{"b":"red"}}"#);
        assert_eq!(render(r"{{ '''it's }}''' + r'\' }}").unwrap(), r"it's }}\");
        assert_eq!(render("{{key").unwrap_err(), "a `{{` has no `}}`");
        assert_eq!(render("{{null}}").unwrap_err(), "a hole is null");
    }

    #[test]
    fn only_the_first_braces_are_a_hash_tag() {
        assert!(compile("a:{{{key}}}:b").unwrap().is_tagged_by_key());
        for source in ["a:{{key}}", "{x}:{{{key}}}", "{{{key}}x}", "{{{key + 'x'}}}", "plain"] {
            assert!(!compile(source).unwrap().is_tagged_by_key(), "{source}");
        }
    }
}
