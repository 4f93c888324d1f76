//! The small payloads of a batch in one buffer.
//!
//! Most records are only looked at. An allocation for each, made on the source's thread and freed on Ingest's, would cost
//! as much as looking does.

/// For a larger payload, a second copy costs more than an allocation of its own.
const MAX_PACKED_BYTES: usize = 2048;

/// Either empty, or with an entry for each of the batch's messages.
#[derive(Debug, Default)]
pub struct Payloads {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Payloads {
    /// Makes room for payloads of these lengths.
    pub fn reserve(&mut self, lengths: impl ExactSizeIterator<Item = usize>) {
        self.ends.reserve(lengths.len());
        self.bytes.reserve(lengths.filter(|&length| length <= MAX_PACKED_BYTES).sum());
    }

    /// Takes the next message's payload. Returns what the message itself is to hold, which is empty if it was packed.
    #[inline]
    pub fn push(&mut self, payload: Option<&[u8]>) -> Option<Vec<u8>> {
        let own = payload.map(|payload| {
            if payload.len() > MAX_PACKED_BYTES {
                return payload.to_vec();
            }
            self.bytes.extend_from_slice(payload);
            Vec::new()
        });
        self.ends.push(self.bytes.len());
        own
    }

    /// All of them, one after the other.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// What was packed for the message at this index of the batch, if anything.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&[u8]> {
        let end = *self.ends.get(index)?;
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        (start < end).then(|| &self.bytes[start..end])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_is_either_packed_or_left_to_its_message() {
        let large = [b'x'; MAX_PACKED_BYTES + 1];
        let given: [Option<&[u8]>; 5] = [Some(b"one"), None, Some(b""), Some(&large), Some(b"two")];
        let mut payloads = Payloads::default();
        let own = given.map(|payload| payloads.push(payload));
        let found: Vec<_> = own.iter().enumerate().map(|(index, own)| payloads.get(index).or(own.as_deref())).collect();
        assert_eq!((&found[..], payloads.as_bytes().len()), (&given[..], 6));
    }
}
