//! Produces a list of records so that each is acknowledged or refused, and the last copy of each key is its latest.

use std::collections::HashSet;

use rdkafka::ClientConfig;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{DeliveryFuture, FutureProducer, FutureRecord, Producer};
use sluicebox_actors::port::{PortResult, Refusal};
use tokio::time::timeout;

use super::acceptance::{Acceptance, Fit, Round};
use super::connection::BATCH_BYTES;
use super::context::Context;
use super::topic::PATIENCE;

pub type Record<'a> = FutureRecord<'a, [u8], [u8]>;

enum Slot {
    Unsent,
    /// A broker refuses a batch as a whole, so each of its records is sent again alone.
    Suspect,
    Sent {
        receipt: DeliveryFuture,
        alone: bool,
    },
    Acknowledged,
    Refused(String),
}

/// How far one list has got. Offering it again after an error repeats nothing that is still on its way.
pub struct Delivery(Vec<Slot>);

impl Delivery {
    pub fn of(records: usize) -> Self {
        Self((0..records).map(|_| Slot::Unsent).collect())
    }

    /// Gives a refused record another try, the next time that the list is offered.
    pub fn insist_on(&mut self, refusal: &Refusal) {
        self.0[refusal.index] = Slot::Suspect;
    }
}

pub struct OrderedProducer {
    config: ClientConfig,
    context: Context,
    acceptance: Acceptance,
    producer: Option<FutureProducer<Context>>,
}

impl OrderedProducer {
    /// `acceptance` is that of the one topic that it sends to.
    pub fn new(config: ClientConfig, context: Context, acceptance: Acceptance) -> Self {
        // Made now so that it is connected by the first record. A failure comes up again then.
        let producer = config.create_with_context(context.clone()).ok();
        Self { config, context, acceptance, producer }
    }

    fn producer(&mut self) -> PortResult<FutureProducer<Context>> {
        let producer = match self.producer.take().filter(|producer| producer.client().fatal_error().is_none()) {
            Some(producer) => producer,
            None => {
                self.config.create_with_context(self.context.clone()).map_err(|error| self.context.explain(&error))?
            }
        };
        Ok(self.producer.insert(producer).clone())
    }

    /// `record` builds the record at an index of the list.
    pub async fn deliver<'a>(
        &mut self,
        delivery: &mut Delivery,
        record: impl Fn(usize) -> Record<'a>,
    ) -> PortResult<Vec<Refusal>> {
        self.producer.iter().for_each(|producer| self.context.renew_password(producer.client()));
        let slots = &mut delivery.0;
        while slots.iter().any(|slot| !matches!(slot, Slot::Acknowledged | Slot::Refused(_))) {
            if !slots.iter().any(|slot| matches!(slot, Slot::Sent { .. })) {
                self.send(slots, &record)?;
            }
            self.collect(slots).await?;
        }
        self.context.forget_trouble();
        let refusal = |(index, slot): (usize, &Slot)| match slot {
            Slot::Refused(reason) => Some(Refusal { index, reason: reason.clone() }),
            _ => None,
        };
        Ok(slots.iter().enumerate().filter_map(refusal).collect())
    }

    /// Sends what can go now, in order. Nothing is on its way when this begins.
    fn send<'a>(&mut self, slots: &mut [Slot], record: impl Fn(usize) -> Record<'a>) -> PortResult<()> {
        let producer = self.producer()?;
        reopen_overtakers(slots, |index| record(index).key);
        let batch_bytes = self.config.get("batch.size").and_then(|size| size.parse().ok()).unwrap_or(BATCH_BYTES);
        let (mut round, mut first) = (Round::new(self.acceptance.limits(), batch_bytes), true);
        for (index, slot) in slots.iter_mut().enumerate() {
            if !matches!(slot, Slot::Unsent | Slot::Suspect) {
                continue;
            }
            let record = record(index);
            let fit = if matches!(slot, Slot::Suspect) { Fit::Alone } else { round.add(&record) };
            if fit != Fit::Joins && !first {
                break;
            }
            let alone = fit == Fit::Alone;
            match producer.send_result(record) {
                Ok(receipt) => *slot = Slot::Sent { receipt, alone },
                Err((error, _)) if is_about_the_record(&error) => *slot = Slot::Refused(refusal(&error)),
                Err((KafkaError::MessageProduction(Code::QueueFull), _)) if !first => break,
                Err((error, _)) => return Err(self.context.explain(&error)),
            }
            first = false;
            if alone {
                break;
            }
        }
        Ok(())
    }

    /// Waits for all that is on its way.
    async fn collect(&self, slots: &mut [Slot]) -> PortResult<()> {
        let mut failure = None;
        for slot in slots {
            let Slot::Sent { receipt, alone } = slot else { continue };
            let receipt = timeout(PATIENCE, receipt).await;
            *slot = match receipt.map_err(|_| self.context.explain_code(Code::OperationTimedOut))? {
                Ok(Ok(_)) => Slot::Acknowledged,
                Ok(Err((error, _))) if is_about_the_record(&error) && *alone => Slot::Refused(refusal(&error)),
                Ok(Err((error, _))) if is_about_the_record(&error) => {
                    self.acceptance.note_refused_batch();
                    Slot::Suspect
                }
                Ok(Err((error, _))) => {
                    failure.get_or_insert_with(|| self.context.explain(&error));
                    Slot::Unsent
                }
                // Its producer was replaced.
                Err(_) => Slot::Unsent,
            };
        }
        failure.map_or(Ok(()), Err)
    }
}

/// A record that got through ahead of an earlier one of its key is sent once more, after it.
fn reopen_overtakers<'a>(slots: &mut [Slot], key: impl Fn(usize) -> Option<&'a [u8]>) {
    let Some(last) = slots.iter().rposition(|slot| matches!(slot, Slot::Acknowledged)) else { return };
    let mut behind = HashSet::new();
    for (index, slot) in slots[..=last].iter_mut().enumerate() {
        match slot {
            Slot::Unsent | Slot::Suspect => behind.extend(key(index)),
            Slot::Acknowledged if !behind.is_empty() && key(index).is_some_and(|key| behind.contains(key)) => {
                *slot = Slot::Unsent;
            }
            _ => {}
        }
    }
}

fn is_about_the_record(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge | Code::InvalidRecord)
    )
}

fn refusal(error: &KafkaError) -> String {
    match error.rdkafka_error_code() {
        Some(Code::InvalidRecord) => {
            "the topic refuses the record, as a compacted one does when there is no key".into()
        }
        _ => "too large for the topic's `max.message.bytes` or the `message.max.bytes` property".into(),
    }
}
