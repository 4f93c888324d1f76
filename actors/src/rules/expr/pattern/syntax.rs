//! From RE2's syntax, which CEL specifies, to that of the regex crate.
//!
//! In RE2, `\d`, `\s`, `\w` and `\b` know only ASCII, and several characters are plain that the crate gives a meaning.

pub(super) fn from_re2(mut rest: &str) -> String {
    let mut out = String::with_capacity(rest.len());
    // Where in `out` the members of the open `[...]` begin.
    let mut class = None;
    while let Some(next) = rest.chars().next() {
        let after = &rest[next.len_utf8()..];
        let is_first = class == Some(out.len());
        let length = match (next, class) {
            ('\\', _) => 1 + push_escape(&mut out, after),
            ('[', None) => {
                let opening = if after.starts_with('^') { "[^" } else { "[" };
                out.push_str(opening);
                class = Some(out.len());
                opening.len()
            }
            ('[', Some(_)) => match named_class(rest) {
                Some(name) => copy(&mut out, name),
                None => push_plain(&mut out, next),
            },
            (']', Some(_)) if !is_first => {
                class = None;
                copy(&mut out, "]")
            }
            (']' | '&' | '~', Some(_)) => push_plain(&mut out, next),
            ('-', Some(_)) if is_first || (out.ends_with('-') && !out.ends_with("\\-")) => push_plain(&mut out, next),
            ('{', None) if !is_repetition(after) => push_plain(&mut out, next),
            _ => copy(&mut out, &rest[..next.len_utf8()]),
        };
        rest = &rest[length..];
    }
    out
}

/// Translates the escape whose text after the backslash begins `rest`, and returns the length of that text.
fn push_escape(out: &mut String, rest: &str) -> usize {
    let Some(letter) = rest.chars().next() else {
        out.push('\\');
        return 0;
    };
    let after = &rest[letter.len_utf8()..];
    let translated = match letter {
        'd' => "[0-9]",
        'D' => "[^0-9]",
        'w' => "[0-9A-Za-z_]",
        'W' => "[^0-9A-Za-z_]",
        's' => r"[\t\n\f\r ]",
        'S' => r"[^\t\n\f\r ]",
        'b' => r"(?-u:\b)",
        'B' => r"(?-u:\B)",
        '<' => "<",
        '>' => ">",
        // One digit alone is a backreference, which RE2 refuses. The crate would take it for an octal code.
        '1'..='7' if !after.starts_with(|digit| matches!(digit, '0'..='7')) => r"\8",
        'Q' => {
            let (quoted, end) = after.split_once(r"\E").map_or((after, 0), |(quoted, _)| (quoted, 2));
            out.push_str(&regex::escape(quoted));
            return 1 + quoted.len() + end;
        }
        _ => {
            let has_braces = matches!(letter, 'p' | 'P' | 'x' | 'u' | 'U') && after.starts_with('{');
            let braces = if has_braces { after.find('}').map_or(after, |end| &after[..=end]) } else { "" };
            match (letter, braces.strip_prefix("{^")) {
                ('p', Some(name)) => out.extend([r"\P{", name]),
                ('P', Some(name)) => out.extend([r"\p{", name]),
                _ => out.extend(["\\", &rest[..letter.len_utf8()], braces]),
            }
            return letter.len_utf8() + braces.len();
        }
    };
    out.push_str(translated);
    1
}

fn copy(out: &mut String, text: &str) -> usize {
    out.push_str(text);
    text.len()
}

fn push_plain(out: &mut String, symbol: char) -> usize {
    out.extend(['\\', symbol]);
    1
}

/// A class such as `[:alpha:]` at the start of `text`.
fn named_class(text: &str) -> Option<&str> {
    let after = text.strip_prefix("[:")?.trim_start_matches(|c: char| c == '^' || c.is_ascii_lowercase());
    Some(&text[..text.len() - after.strip_prefix(":]")?.len()])
}

/// Whether `text` goes on as `2}`, `2,}` or `2,5}`.
fn is_repetition(text: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let after = text.trim_start_matches(is_digit);
    after.len() < text.len() && after.strip_prefix(',').unwrap_or(after).trim_start_matches(is_digit).starts_with('}')
}
