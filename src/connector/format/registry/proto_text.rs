//! Reduces the text of a Protobuf schema to what decoding needs.
//!
//! The compiler knows no editions, and refuses an option whose file is not imported, which registries accept. So
//! options are dropped, and an edition is rewritten as proto2, the more lenient syntax. Of an edition's features only a
//! field's presence changes the JSON: a field with implicit presence becomes `required`, which is never absent.

/// Options that change how a file compiles.
const KEPT_OPTIONS: [&str; 2] = ["map_entry", "allow_alias"];

pub fn reduce(text: &str) -> String {
    let statements = statements(tokens(text));
    let is_edition = statements.first().is_some_and(|first| first[0] == "edition");
    // Only a file can set it for more than one field.
    let in_file = statements.iter().filter(|statement| statement[0] == "option").find_map(|it| explicit_presence(it));
    let mut out = String::new();
    // The first word of each block that is open.
    let mut blocks: Vec<&str> = Vec::new();
    for statement in &statements {
        let mut words = without_field_options(statement);
        if is_edition && matches!(words[..], ["export" | "local", "message" | "enum", _, "{"]) {
            words.remove(0);
        }
        if let [first, .., "{"] = words[..] {
            blocks.push(first);
        }
        let is_unused = blocks.iter().any(|block| matches!(*block, "extend" | "service"));
        let block = blocks.last().copied();
        if words.last() == Some(&"}") {
            blocks.pop();
        }
        match words[..] {
            _ if is_unused => continue,
            ["edition", ..] if block.is_none() => words = vec!["syntax = \"proto2\";"],
            ["option", name, ..] if !KEPT_OPTIONS.contains(&name) => continue,
            ["import", "option", ..] => continue,
            ["reserved" | "extensions", ..] if block.is_some() && !words.contains(&"=") => continue,
            ["option" | "repeated", ..] | ["map", "<", ..] => {}
            [_, .., ";"] if is_edition && block == Some("message") => {
                let is_explicit = explicit_presence(statement).or(in_file).unwrap_or(true);
                words.insert(0, if is_explicit { "optional" } else { "required" });
            }
            _ => {}
        }
        out += &words.join(" ");
        out.push('\n');
    }
    out
}

/// Names and numbers, quoted strings, and single punctuation marks. Comments are left out.
fn tokens(text: &str) -> Vec<&str> {
    let is_in_word = |c: char| c.is_alphanumeric() || matches!(c, '_' | '.' | '-' | '+');
    let (mut rest, mut tokens) = (text.trim_start_matches('\u{feff}').trim_start(), Vec::new());
    while let Some(first) = rest.chars().next() {
        let is_comment = rest.starts_with("//") || rest.starts_with("/*");
        let length = match first {
            '/' if rest.starts_with("//") => rest.find('\n'),
            '/' if rest.starts_with("/*") => rest[2..].find("*/").map(|at| at + 4),
            '"' | '\'' => {
                let mut is_escaped = false;
                let closes = |c: char| {
                    let closes = c == first && !is_escaped;
                    is_escaped = c == '\\' && !is_escaped;
                    closes
                };
                rest[1..].find(closes).map(|at| at + 2)
            }
            _ if is_in_word(first) => rest.find(|c| !is_in_word(c)),
            _ => Some(first.len_utf8()),
        };
        let (token, after) = rest.split_at(length.unwrap_or(rest.len()));
        if !is_comment {
            tokens.push(token);
        }
        rest = after.trim_start();
    }
    tokens
}

/// Cuts after each `;`, and after each brace that opens or closes a block. Those of an option's value do neither.
fn statements(tokens: Vec<&str>) -> Vec<Vec<&str>> {
    let (mut all, mut current, mut depth) = (Vec::new(), Vec::new(), 0_usize);
    for token in tokens {
        current.push(token);
        match token {
            "[" => depth += 1,
            "{" if depth > 0 || current[0] == "option" => depth += 1,
            "]" | "}" if depth > 0 => depth -= 1,
            ";" | "{" | "}" if depth == 0 => all.push(std::mem::take(&mut current)),
            _ => {}
        }
    }
    // An unfinished statement is left for the compiler to refuse.
    if !current.is_empty() {
        all.push(current);
    }
    all
}

/// `json_name` stays, since the compiler refuses two fields whose JSON names would be equal without it.
fn without_field_options<'a>(statement: &[&'a str]) -> Vec<&'a str> {
    let Some(start) = statement.iter().position(|&token| token == "[") else { return statement.into() };
    let mut words = statement[..start].to_vec();
    if let Some(option) = statement[start..].windows(3).find(|option| option[..2] == ["json_name", "="]) {
        words.extend(["[", "json_name", "=", option[2], "]"]);
    }
    words.extend(statement.last());
    words
}

/// What the statement's options say of it, if anything.
fn explicit_presence(statement: &[&str]) -> Option<bool> {
    let is_presence = |option: &&[&str]| matches!(option[0], "features.field_presence" | "field_presence");
    statement.windows(3).find(is_presence).map(|option| option[2] != "IMPLICIT")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reduced(text: &str) -> String {
        reduce(text).trim().replace('\n', " ")
    }

    #[test]
    fn options_and_comments_go_whatever_they_hold() {
        let text = r#"syntax = "proto2"; /* a; { */ option (x) = { a: "}\";" b { c: [1] } }; // }
            message M { optional int32 n = 1 [(y) = { z: [{}] }, json_name = "N"]; extensions 5 to max; }
            service S { rpc A (M) returns (M) { option (z) = 1; } } enum E { option allow_alias = true; A = -1; }"#;
        let expected = r#"syntax = "proto2" ; message M { optional int32 n = 1 [ json_name = "N" ] ; } "#;
        assert_eq!(reduced(text), expected.to_owned() + "enum E { option allow_alias = true ; A = -1 ; }");
    }

    #[test]
    fn text_that_breaks_off_anywhere_is_no_panic() {
        let text = r#"edition = "2023"; /* é */ message M { string é = 1 [default = "é\""]; } [ ] } ;"#;
        for (end, _) in text.char_indices() {
            assert!(reduce(&text[..end]).len() <= 2 * text.len());
            assert!(reduce(&text[end..]).len() <= 2 * text.len());
        }
    }
}
