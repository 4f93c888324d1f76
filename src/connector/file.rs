//! Lines of JSON or of text, from a file or from standard input.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use chrono::Utc;
use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sluicebox_actors::port::{
    Assignment, Batch, Message, Offset, OffsetSpec, Offsets, Partition, PortResult, Position, Source, SourceKind,
    Unavailable,
};
use tokio::sync::mpsc;

use super::format::{Format, LONG_LINE, without_decoding_fault};
use super::thread;

const MAX_LINE_BYTES: usize = 16 << 20;
/// How much of an over-long line its dead letter shows.
const EXCERPT_BYTES: usize = 1024;
const BUFFER_BYTES: usize = 256 << 10;
const BATCH_MESSAGES: usize = 1000;

/// A message's offset is its line number, counted from 1.
pub struct FileSource {
    path: PathBuf,
    format: Format,
    assigned: AtomicBool,
}

impl FileSource {
    /// `-` is standard input.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), format: Format::Json, assigned: AtomicBool::new(false) }
    }

    /// Lines of text keep the space around them, and may look like anything.
    pub fn in_format(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// Tells whether the input is there, without taking anything from a pipe.
    pub async fn probe(&self) -> PortResult<()> {
        if is_stdin(&self.path) {
            return Ok(());
        }
        let readable = self.path.metadata().and_then(|found| match found {
            found if found.is_dir() => Err(ErrorKind::IsADirectory.into()),
            found if found.is_file() => File::open(&self.path).map(drop),
            _ => Ok(()),
        });
        readable.map_err(|error| unreadable(&self.path, &error))
    }
}

#[async_trait]
impl Source for FileSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Finite
    }

    async fn assignment(&self) -> Assignment {
        if self.assigned.swap(true, Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
        // No run continues another: the file may have changed.
        Assignment { topic_id: fastrand::u64(1..u64::MAX), partitions: vec![Partition(0)], released: None }
    }

    async fn locate(&self, _: OffsetSpec) -> PortResult<Offsets> {
        Ok(Offsets::from([(Partition(0), Offset::FIRST)]))
    }

    fn read(&self, _: Offsets) -> mpsc::Receiver<Batch> {
        let (batches, receiver) = mpsc::channel(2);
        let (path, format) = (self.path.clone(), self.format);
        thread::spawn("file", move || {
            let outcome = open(&path).and_then(|input| send_lines(input, format, &batches));
            let end = Some(outcome.map_err(|error| unreadable(&path, &error)));
            let _ = batches.blocking_send(Batch { end, ..Batch::default() });
        });
        receiver
    }

    async fn decode_again(&self, message: Message) -> Message {
        without_decoding_fault(message)
    }

    fn commit(&self, _: &BTreeMap<Partition, Position>) {}

    async fn close(&self) {}
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

fn unreadable(path: &Path, error: &io::Error) -> Unavailable {
    let name = if is_stdin(path) { "standard input".into() } else { path.display().to_string() };
    Unavailable(format!("cannot read {name}: {error}"))
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    if is_stdin(path) {
        return Ok(Box::new(progress(None).wrap_read(io::stdin())));
    }
    let file = File::open(path)?;
    let found = file.metadata()?;
    Ok(Box::new(progress(found.is_file().then_some(found.len())).wrap_read(file)))
}

/// Drawn on standard error, and only if that is a terminal.
fn progress(bytes: Option<u64>) -> ProgressBar {
    let (bar, template) = match bytes {
        Some(bytes) => (ProgressBar::new(bytes), "{wide_bar} {bytes}/{total_bytes}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} read"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Why a file is not made of lines at all, from its first line and the first character after that.
fn whole_file_fault(first: &[u8], next: Option<u8>, format: Format) -> Option<&'static str> {
    const ARRAY: &str = "it is one JSON array, not JSON Lines; convert it with `jq -c '.[]'`";
    match first {
        [0x1f, 0x8b, ..] => Some("it is compressed with gzip; set `path = \"-\"` and pipe it through `zcat`"),
        _ if format == Format::Text => None,
        _ if first.windows(3).any(|bytes| bytes == b"}\r{") => {
            Some("its lines end in CR alone, not in LF or CRLF; convert it with `tr '\\r' '\\n'`")
        }
        b"{" if next == Some(b'"') => Some("its JSON is spread over lines, not JSON Lines; convert it with `jq -c .`"),
        b"[" if matches!(next, Some(b'{' | b']')) => Some(ARRAY),
        [b'[', items @ ..] if items.trim_ascii_start().starts_with(b"{") => {
            // A whole array with more lines after it is just one bad record.
            (!first.ends_with(b"}]") || next.is_none()).then_some(ARRAY)
        }
        _ => None,
    }
}

/// Passes over space, and counts the lines that it ends.
fn peek_past_space(input: &mut impl BufRead, lines: &mut i64) -> io::Result<Option<u8>> {
    loop {
        match input.fill_buf()?.first().copied() {
            Some(byte) if byte.is_ascii_whitespace() => {
                *lines += i64::from(byte == b'\n');
                input.consume(1);
            }
            next => return Ok(next),
        }
    }
}

fn send_lines(input: impl Read, format: Format, batches: &mpsc::Sender<Batch>) -> io::Result<()> {
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    let mut input = BufReader::with_capacity(BUFFER_BYTES, text);
    let (mut line, mut messages) = (Vec::new(), Vec::new());
    let (mut number, mut now_us, mut is_first) = (0, 0, true);
    while input.by_ref().take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line)? > 0 {
        number += 1;
        let too_long = line.len() > MAX_LINE_BYTES && !line.ends_with(b"\n");
        if too_long {
            input.skip_until(b'\n')?;
        }
        let content = match format {
            _ if too_long => &line[..EXCERPT_BYTES],
            Format::Text => without_line_ending(&line),
            _ => line.trim_ascii(),
        };
        if !content.trim_ascii().is_empty() || too_long {
            if messages.is_empty() {
                now_us = Utc::now().timestamp_micros();
            }
            let mut message = Message::new(Partition(0), Offset(number), now_us, None, Some(content.to_vec()));
            if too_long {
                message.extra_mut().fault =
                    Some(format!("{LONG_LINE}{number} is longer than {} MiB", MAX_LINE_BYTES >> 20));
            }
            messages.push(message);
            if std::mem::take(&mut is_first) {
                // Only a line that is no record waits for the next, which a pipe may be slow to give.
                let is_suspect = format != Format::Text && matches!(content, [b'[', ..] | b"{");
                let next = if is_suspect { peek_past_space(&mut input, &mut number)? } else { None };
                if let Some(fault) = whole_file_fault(content, next, format) {
                    return Err(io::Error::other(fault));
                }
            }
        }
        line.clear();
        // Without a whole line in the buffer the next read may block, or fail.
        if messages.len() >= BATCH_MESSAGES || !input.buffer().contains(&b'\n') {
            let batch = Batch {
                messages: std::mem::take(&mut messages),
                reached: vec![(Partition(0), Offset(number + 1))],
                ..Batch::default()
            };
            if batches.blocking_send(batch).is_err() {
                break;
            }
        }
    }
    Ok(())
}

fn without_line_ending(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn messages(input: impl Read) -> Vec<Message> {
        let (sender, mut receiver) = mpsc::channel(100);
        send_lines(input, Format::Json, &sender).unwrap();
        std::iter::from_fn(|| receiver.try_recv().ok()).flat_map(|batch| batch.messages).collect()
    }

    fn lines(input: &[u8]) -> Vec<(i64, Vec<u8>)> {
        messages(input).into_iter().map(|message| (message.offset.0, message.payload.unwrap())).collect()
    }

    #[test]
    fn files_as_people_save_them_give_the_same_lines() {
        let clean = lines("{\"a\":\"é\"}\n\n{\"a\":2}\n".as_bytes());
        assert_eq!(clean, [(1, "{\"a\":\"é\"}".into()), (3, "{\"a\":2}".into())]);
        let windows = "\u{feff}{\"a\":\"é\"}\r\n \t\r\n{\"a\":2}";
        assert_eq!(lines(windows.as_bytes()), clean);
        assert_eq!(lines(&windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), clean);
    }

    #[test]
    fn invalid_utf8_is_left_for_the_engine_to_refuse() {
        assert_eq!(lines(b"\xef\xbb\xbf{\"a\":\"\xe9\"}\n"), [(1, b"{\"a\":\"\xe9\"}".to_vec())]);
    }

    #[test]
    fn an_over_long_line_is_a_fault_and_the_next_is_read() {
        let read = messages(io::repeat(b'x').take(MAX_LINE_BYTES as u64 * 2).chain(&b"\n{}\n"[..]));
        assert_eq!(read[0].extra.as_ref().unwrap().fault.as_deref(), Some("line 1 is longer than 16 MiB"));
        assert_eq!(read[0].size_bytes(), EXCERPT_BYTES);
        assert_eq!((read[1].offset.0, read[1].payload.as_deref()), (2, Some(&b"{}"[..])));
    }

    #[test]
    fn a_pipe_delivers_each_line_as_it_comes() {
        let (pipe, mut writer) = io::pipe().unwrap();
        let (sender, mut receiver) = mpsc::channel(1);
        thread::spawn("test", move || send_lines(pipe, Format::Json, &sender).unwrap());
        writer.write_all(b"{\"a\":1}\n{\"a\"").unwrap();
        assert_eq!(receiver.blocking_recv().unwrap().messages.len(), 1);
    }

    #[tokio::test]
    async fn a_missing_file_ends_the_read_with_its_name() {
        let end = FileSource::new("no/such.jsonl").read(Offsets::new()).recv().await.unwrap().end.unwrap();
        assert!(end.unwrap_err().0.starts_with("cannot read no/such.jsonl: "));
    }
}
