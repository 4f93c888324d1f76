//! MessagePack for the scripts. Redis reads one packed argument much faster than thousands of plain ones.

use rmp::encode::{self, ByteBuf};
use rmp::{Marker, decode};

/// A marker and a 32-bit length.
const HEADER_BYTES: usize = 5;

/// A list that is encoded as it grows.
pub struct List {
    bytes: ByteBuf,
    /// The items of the innermost list that is open.
    len: u32,
}

/// A value as Lua's `cmsgpack` reads it.
pub trait Item {
    fn write(self, bytes: &mut ByteBuf);
}

/// One string, made of these pieces.
pub struct Joined<'a>(pub &'a [&'a [u8]]);

impl Default for List {
    fn default() -> Self {
        let mut list = Self { bytes: ByteBuf::new(), len: 0 };
        list.open();
        list
    }
}

impl List {
    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn push(&mut self, item: impl Item) -> &mut Self {
        item.write(&mut self.bytes);
        self.len += 1;
        self
    }

    /// Adds a list of whatever `fill` pushes.
    pub fn push_list(&mut self, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let (outer, header) = (std::mem::take(&mut self.len), self.open());
        fill(self);
        self.close(header, Marker::Array32, self.len);
        self.len = outer + 1;
        self
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.close(0, Marker::Array32, self.len);
        self.bytes.into_vec()
    }

    /// As a map, whose keys and values were pushed in turn.
    pub fn into_map(mut self) -> Vec<u8> {
        self.close(0, Marker::Map32, self.len / 2);
        self.bytes.into_vec()
    }

    /// Leaves room for a header, and tells where.
    fn open(&mut self) -> usize {
        let bytes = self.bytes.as_mut_vec();
        bytes.extend([0; HEADER_BYTES]);
        bytes.len() - HEADER_BYTES
    }

    fn close(&mut self, header: usize, marker: Marker, len: u32) {
        let header = &mut self.bytes.as_mut_vec()[header..][..HEADER_BYTES];
        header[0] = marker.to_u8();
        header[1..].copy_from_slice(&len.to_be_bytes());
    }
}

/// The items of a script's packed list of integers.
pub fn numbers(mut packed: &[u8]) -> impl Iterator<Item = i64> {
    let len = decode::read_array_len(&mut packed).unwrap_or(0);
    (0..len).map_while(move |_| decode::read_int(&mut packed).ok())
}

// Writing to a `ByteBuf` cannot fail.

impl Item for Joined<'_> {
    /// `cmsgpack` knows no binary type, and takes any bytes in a string.
    fn write(self, bytes: &mut ByteBuf) {
        _ = encode::write_str_len(bytes, self.0.iter().map(|piece| piece.len() as u32).sum());
        self.0.iter().for_each(|piece| bytes.as_mut_vec().extend_from_slice(piece));
    }
}

impl Item for &[u8] {
    fn write(self, bytes: &mut ByteBuf) {
        Joined(&[self]).write(bytes);
    }
}

impl Item for &str {
    fn write(self, bytes: &mut ByteBuf) {
        self.as_bytes().write(bytes);
    }
}

impl Item for bool {
    fn write(self, bytes: &mut ByteBuf) {
        _ = encode::write_bool(bytes, self);
    }
}

impl Item for i64 {
    fn write(self, bytes: &mut ByteBuf) {
        _ = encode::write_sint(bytes, self);
    }
}

impl Item for usize {
    fn write(self, bytes: &mut ByteBuf) {
        _ = encode::write_uint(bytes, self as u64);
    }
}

/// `None` is `false`, since a `nil` would end a Lua list.
impl<T: Item> Item for Option<T> {
    fn write(self, bytes: &mut ByteBuf) {
        match self {
            Some(item) => item.write(bytes),
            None => false.write(bytes),
        }
    }
}
