use std::collections::HashSet;
use std::time::Instant;

use super::split;
use crate::fuzz::{self, Rng, pick};

const KINDS: [&str; 6] = ["prose", "code", "no spaces", "repeated paragraphs", "one paragraph", "log"];

fn word(rng: &mut Rng) -> String {
    match rng.u8(..3) {
        0 => pick(rng, &["the", "of", "and", "a", "to", "in", "café"]).into(),
        _ => (0..rng.usize(3..10)).map(|_| rng.lowercase()).collect(),
    }
}

fn sentences(rng: &mut Rng, most: usize) -> String {
    let sentence = |rng: &mut Rng| (0..rng.usize(4..25)).map(|_| word(rng)).collect::<Vec<_>>().join(" ") + ".";
    (0..rng.usize(1..=most)).map(|_| sentence(rng)).collect::<Vec<_>>().join(" ")
}

fn document(rng: &mut Rng, kind: &str, bytes: usize) -> String {
    let (mut text, repeated) = (String::new(), sentences(rng, 6) + "\n\n");
    while text.len() < bytes {
        text += &match kind {
            "prose" => sentences(rng, 14) + "\n\n",
            "code" => {
                let line = |rng: &mut Rng| format!("    let {} = {}(&self);\n", word(rng), word(rng));
                let body: String = (0..rng.usize(1..40)).map(|_| line(rng)).collect();
                format!("#[inline]\nfn {}() {{\n{body}}}\n\n", word(rng))
            }
            "no spaces" => {
                (0..50).map(|_| if rng.bool() { rng.alphanumeric() } else { rng.char('一'..'龥') }).collect()
            }
            "repeated paragraphs" => repeated.clone(),
            "one paragraph" => sentences(rng, 3) + " ",
            _ => format!("2030-01-01 INFO request {} took {} ms and succeeded\n", rng.u32(..), rng.u16(..)),
        };
    }
    text
}

/// Inserts, deletes or replaces a few words.
fn edit(rng: &mut Rng, text: &str) -> String {
    let start = text.floor_char_boundary(rng.usize(..=text.len()));
    let (inserted, deleted) = pick(rng, &[(true, 0), (false, 30), (true, 8)]);
    let end = text.ceil_char_boundary(text.len().min(start + deleted));
    let new: String = (0..if inserted { rng.usize(1..4) } else { 0 }).map(|_| word(rng) + " ").collect();
    [&text[..start], &new, &text[end..]].concat()
}

/// No local rule can promise this for every text, so longer runs allow one edit in a hundred to change more.
#[test]
fn an_edit_changes_at_most_three_chunks() {
    for kind in KINDS {
        let text = document(&mut Rng::with_seed(0), kind, 100_000);
        let known: HashSet<_> = split(&text, 1000, 0).collect();
        let mut changes = Vec::new();
        fuzz::run(
            30,
            |rng| rng.u64(..),
            |&seed| {
                let edited = edit(&mut Rng::with_seed(seed), &text);
                changes.push(split(&edited, 1000, 0).filter(|chunk| !known.contains(chunk)).count());
                true
            },
        );
        let more = changes.iter().filter(|&&changed| changed > 3).count();
        println!("{kind}: {more} of {} edits changed more than three chunks", changes.len());
        assert!(more <= changes.len() / 100, "{kind}: {changes:?}");
    }
}

#[test]
fn chunks_are_not_needlessly_small() {
    for kind in KINDS {
        let text = document(&mut Rng::with_seed(1), kind, 100_000);
        let sizes: Vec<_> = split(&text, 1000, 0).map(|chunk| chunk.chars().count()).collect();
        assert!(sizes.iter().sum::<usize>() / sizes.len() > 550, "{kind}: {sizes:?}");
        assert!(sizes.iter().filter(|&&size| size < 250).count() < sizes.len() / 10, "{kind}: {sizes:?}");
    }
}

#[test]
fn no_text_is_lost_and_no_chunk_is_too_long() {
    let make = |rng: &mut Rng| {
        let pieces = ["a", "é", "𝄞", "word", " ", "  ", ". ", "。", "\n", "\r\n", "\n\n", "\n \n"];
        let text: String =
            (0..rng.usize(..150)).map(|_| pick(rng, &pieces).repeat(pick(rng, &[1, 1, 1, 20]))).collect();
        let size = rng.usize(1..60);
        (text, size, rng.usize(..size))
    };
    fuzz::run(1000, make, |(text, size, overlap)| {
        assert_eq!(&split(text, *size, 0).collect::<String>(), text);
        let mut covered = 0;
        for chunk in split(text, *size, *overlap) {
            let start = chunk.as_ptr() as usize - text.as_ptr() as usize;
            assert!(chunk.chars().count() <= *size && start + chunk.len() > covered);
            assert!(text[start..covered].chars().count() <= *overlap);
            covered = start + chunk.len();
        }
        assert_eq!(covered, text.len());
        true
    });
}

#[test]
fn cuts_prefer_paragraphs_then_lines_sentences_and_words() {
    let chunks = |text, size, overlap| split(text, size, overlap).collect::<Vec<_>>();
    assert_eq!(chunks("a\r\n\r\nbb. cc\ndd ee ff gg h", 22, 0), ["a\r\n\r\n", "bb. cc\ndd ee ff gg h"]);
    assert_eq!(chunks("aa. bb\n  cc. dd", 10, 0), ["aa. bb\n", "  cc. dd"]);
    assert_eq!(chunks("aa bb. cc dd", 10, 0), ["aa bb. ", "cc dd"]);
    assert_eq!(chunks("aaaa bbbbbbb", 10, 0), ["aaaa ", "bbbbbbb"]);
    assert_eq!(chunks("aaaa bb. cccc dd.", 14, 5), ["aaaa bb. ", "bb. cccc dd."]);
    assert_eq!(chunks("", 10, 0), [""; 0]);
}

#[test]
fn the_cuts_are_fixed() {
    let text = KINDS.map(|kind| document(&mut Rng::with_seed(7), kind, 10_000)).concat();
    let chunks: Vec<_> = split(&text, 1000, 0).collect();
    assert_eq!(xxhash_rust::xxh3::xxh3_64(chunks.join("\0").as_bytes()), 3_641_981_933_803_900_723);
}

#[test]
fn time_grows_about_as_the_text_does() {
    let prose = document(&mut Rng::with_seed(1), "prose", 4 << 20);
    let (unbroken, blank) =
        (prose[..prose.floor_char_boundary(1 << 19)].replace([' ', '\n'], "_"), " \n".repeat(1 << 18));
    for text in [prose, unbroken, blank, "a".repeat(1 << 19)] {
        let time = |bytes| {
            let (text, start) = (&text[..text.floor_char_boundary(bytes)], Instant::now());
            assert!(split(text, 200, 0).count() >= text.len() / 210);
            start.elapsed()
        };
        let (part, whole) = (time(text.len() / 32), time(text.len()));
        // Quadratic time would make it 1,024 times as long.
        assert!(whole < part * 400, "{part:?}, then {whole:?}");
    }
}
