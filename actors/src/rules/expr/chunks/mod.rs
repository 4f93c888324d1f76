//! `chunks`: cuts a text into pieces in such a way that an edit changes few of them.
//!
//! Filling each chunk from the left would let one new word move every later cut. Here each place where a cut may go
//! has a rank, which is a hash of the few bytes around it. A piece that is too long is cut at its highest place, and
//! so on, which makes a cut depend on the text near it and not on its offset. Results are paid for by the chunk, so a
//! change to these rules makes users pay for all their documents again.

#[cfg(test)]
mod tests;

use xxhash_rust::xxh3::xxh3_64;

/// How much text on either side of a place gives its rank.
const CONTEXT_BYTES: usize = 6;

/// What a cut keeps whole, in order of preference.
#[derive(Clone, Copy)]
enum Unit {
    Paragraph,
    Line,
    Sentence,
    Word,
    Character,
}

const UNITS: [Unit; 5] = [Unit::Paragraph, Unit::Line, Unit::Sentence, Unit::Word, Unit::Character];

impl Unit {
    /// Whether one begins between `before` and `after`. Space stays with the unit that it follows.
    fn begins(self, before: &str, after: &str) -> bool {
        let is_blank = |c: char| c != '\n' && c.is_whitespace();
        let starts_line = || before.ends_with('\n') && !after.trim_start_matches(is_blank).starts_with('\n');
        let starts_word = || before.ends_with(char::is_whitespace) && !after.starts_with(char::is_whitespace);
        match self {
            Self::Paragraph => starts_line() && before[..before.len() - 1].trim_end_matches(is_blank).ends_with('\n'),
            Self::Line => starts_line(),
            Self::Sentence => {
                let last_word = || before.trim_end().trim_end_matches(['"', '\'', ')', '”', '’']);
                (starts_word() && last_word().ends_with(['.', '!', '?', '…', '।', '؟', '。']))
                    || (before.ends_with(['。', '！', '？']) && after.starts_with(char::is_alphanumeric))
            }
            Self::Word => starts_word(),
            Self::Character => true,
        }
    }
}

/// A place between two characters.
#[derive(Clone, Copy)]
struct Place {
    byte: u32,
    char: u32,
    rank: u32,
}

/// The chunks of `text`, each of at most `size` characters, of which up to `overlap` repeat the text before it.
/// `overlap` is less than `size`.
pub(super) fn split(text: &str, size: usize, overlap: usize) -> impl Iterator<Item = &str> {
    let end = Place { byte: text.len() as u32, char: text.chars().count() as u32, rank: 0 };
    let mut cuts = vec![0];
    if end.char as usize > size {
        let size = (size - overlap) as u32;
        let mut cutter = Cutter { text, size, margin: (size / 4).max(1), cuts };
        cutter.cut(Place { byte: 0, char: 0, rank: 0 }, end, &UNITS);
        cuts = cutter.cuts;
        cuts.sort_unstable();
    }
    cuts.extend((!text.is_empty()).then_some(end.byte));
    (1..cuts.len()).map(move |n| &text[overlap_start(&text[..cuts[n - 1] as usize], overlap)..cuts[n] as usize])
}

/// Where the last `overlap` characters of `before` begin, moved on to the start of a word if they hold one.
fn overlap_start(before: &str, overlap: usize) -> usize {
    let start = before.char_indices().rev().take(overlap).last().map_or(before.len(), |(at, _)| at);
    let mut places = before[start..].char_indices().map(|(at, _)| start + at);
    places.find(|&at| at == 0 || Unit::Word.begins(&before[..at], &before[at..])).unwrap_or(start)
}

struct Cutter<'a> {
    text: &'a str,
    size: u32,
    /// How far a cut stays from the ends of its piece, so that chunks are not tiny.
    margin: u32,
    cuts: Vec<u32>,
}

impl Cutter<'_> {
    /// Cuts the text from `start` to `end` between the first of `units`, and where that fails between the next.
    fn cut(&mut self, start: Place, end: Place, units: &[Unit]) {
        let places = self.places(start, end, units[0]);
        let mut pieces = vec![&places[..]];
        while let Some(piece) = pieces.pop() {
            let (start, end) = (piece[0], piece[piece.len() - 1]);
            if end.char - start.char <= self.size {
                continue;
            }
            let chosen = self.choose(piece);
            if chosen.is_empty() {
                self.cut(start, end, &units[1..]);
                continue;
            }
            let mut from = 0;
            for index in chosen {
                self.cuts.push(piece[index].byte);
                pieces.push(&piece[from..=index]);
                from = index;
            }
            pieces.push(&piece[from..]);
        }
    }

    /// `start`, `end`, and each place between them where a `unit` begins.
    fn places(&self, start: Place, end: Place, unit: Unit) -> Vec<Place> {
        let piece = &self.text[start.byte as usize..end.byte as usize];
        let mut places = vec![start];
        for (char, (at, _)) in (start.char..).zip(piece.char_indices()).skip(1) {
            if unit.begins(&piece[..at], &piece[at..]) {
                let byte = start.byte as usize + at;
                let context = byte.saturating_sub(CONTEXT_BYTES)..self.text.len().min(byte + CONTEXT_BYTES);
                places.push(Place { byte: byte as u32, char, rank: xxh3_64(&self.text.as_bytes()[context]) as u32 });
            }
        }
        places.push(end);
        places
    }

    /// The indexes of the places at which to cut a piece that is too long. None if a unit has to be broken.
    fn choose(&self, piece: &[Place]) -> Vec<usize> {
        let last = piece.len() - 1;
        let first_inside = piece.partition_point(|place| place.char < piece[0].char + self.margin);
        let past_inside = piece.partition_point(|place| place.char + self.margin <= piece[last].char);
        let Some(top) = piece[first_inside..past_inside].iter().map(|place| place.rank).max() else {
            // One unit covers the whole middle. If it fits, keeping it whole is worth a small chunk beside it.
            let (before, after) = (first_inside - 1, first_inside);
            let fits = piece[after].char - piece[before].char <= self.size;
            let is_left_longer = piece[before].char - piece[0].char > piece[last].char - piece[after].char;
            return if fits { vec![if is_left_longer { before } else { after }] } else { Vec::new() };
        };
        let tied: Vec<usize> = (first_inside..last).filter(|&index| piece[index].rank == top).collect();
        if tied.len() == 1 { tied } else { self.fill(piece, &self.break_tie(piece, tied)) }
    }

    /// Places with the same context, as in a log or a table, are told apart by the text from each to the next.
    fn break_tie(&self, piece: &[Place], tied: Vec<usize>) -> Vec<usize> {
        let weight = |n: usize| {
            // The last has no next one, and is weighed like the one before it.
            let n = n.min(tied.len() - 2);
            let (from, to) = (piece[tied[n]], piece[tied[n + 1]]);
            match to.char - from.char {
                length if length > self.size => (u32::MAX, 0),
                length => (length, xxh3_64(&self.text.as_bytes()[from.byte as usize..to.byte as usize])),
            }
        };
        let top = (0..tied.len()).map(weight).max();
        (0..tied.len()).filter(|&n| Some(weight(n)) == top).map(|n| tied[n]).collect()
    }

    /// Where the text repeats exactly, chunks are filled from the left. An edit moves the later cuts, but the chunks
    /// between them have the same text as before.
    fn fill(&self, piece: &[Place], tied: &[usize]) -> Vec<usize> {
        let (mut chosen, mut start) = (Vec::new(), piece[0].char);
        for (n, &index) in tied.iter().enumerate() {
            let next = tied.get(n + 1).map_or(piece[piece.len() - 1], |&next| piece[next]);
            if next.char - start > self.size && piece[index].char - start >= self.margin {
                chosen.push(index);
                start = piece[index].char;
            }
        }
        chosen
    }
}
