//! A source whose messages pass through a decoder.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use sluicebox_actors::port::{
    Assignment, Batch, CommandMark, LeaderEpoch, Message, Offset, OffsetSpec, Offsets, Partition, PortResult, Position,
    Source, SourceKind,
};
use tokio::sync::{mpsc, oneshot};

use super::{Content, Decoder, Session};
use crate::connector::thread;

/// `source`, with its messages decoded on a thread of their own.
pub fn decoded(source: Arc<dyn Source>, decoder: Decoder) -> Arc<dyn Source> {
    Arc::new(Decoded { source, decoder })
}

struct Decoded {
    source: Arc<dyn Source>,
    decoder: Decoder,
}

#[async_trait]
impl Source for Decoded {
    fn kind(&self) -> SourceKind {
        self.source.kind()
    }

    async fn assignment(&self) -> Assignment {
        self.source.assignment().await
    }

    async fn locate(&self, spec: OffsetSpec) -> PortResult<Offsets> {
        self.source.locate(spec).await
    }

    async fn ends(&self) -> PortResult<Offsets> {
        self.source.ends().await
    }

    fn leader_epoch(&self, partition: Partition) -> Option<LeaderEpoch> {
        self.source.leader_epoch(partition)
    }

    async fn truncations(&self, read: BTreeMap<Partition, (Offset, LeaderEpoch)>) -> PortResult<Offsets> {
        self.source.truncations(read).await
    }

    fn read(&self, starts: Offsets) -> mpsc::Receiver<Batch> {
        let (mut input, decoder) = (self.source.read(starts), self.decoder.clone());
        let (output, receiver) = mpsc::channel(1);
        thread::spawn_local("decode", async move || {
            let mut session = decoder.session();
            let forward = async {
                while let Some(mut batch) = input.recv().await {
                    decode_batch(&mut session, &mut batch).await;
                    output.send(batch).await.ok()?;
                }
                Some(())
            };
            tokio::select! {
                _ = forward => {}
                () = output.closed() => {}
            }
        });
        receiver
    }

    async fn decode_again(&self, message: Message) -> Message {
        // The registry's client cannot move between threads, as this future must be able to.
        let ((mut reply, decoded), decoder) = (oneshot::channel(), self.decoder.clone());
        thread::spawn_local("decode-again", async move || {
            let mut session = decoder.session();
            tokio::select! {
                message = session.decode_again(message) => drop(reply.send(message)),
                () = reply.closed() => {}
            }
        });
        decoded.await.expect("the thread answers whoever waits")
    }

    fn commit(&self, positions: &BTreeMap<Partition, Position>) {
        self.source.commit(positions);
    }

    fn set_command_mark(&self, mark: CommandMark) {
        self.source.set_command_mark(mark);
    }

    async fn command_mark(&self) -> PortResult<Option<CommandMark>> {
        self.source.command_mark().await
    }

    async fn close(&self) {
        self.source.close().await;
    }
}

/// Takes out the messages that hold no record, and lets the position pass them.
async fn decode_batch(session: &mut Session, batch: &mut Batch) {
    let mut kept = 0;
    for index in 0..batch.messages.len() {
        let message = &mut batch.messages[index];
        if session.decode(message).await == Content::Data {
            batch.messages.swap(kept, index);
            kept += 1;
        } else {
            batch.reached.push((message.partition, message.offset.next()));
            batch.filtered += 1;
        }
    }
    batch.messages.truncate(kept);
}
