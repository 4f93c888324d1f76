//! The calls into librdkafka and its libraries that have no safe form. No other module has an `unsafe` block.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Once;
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::bindings as sys;
use rdkafka::client::{Client, OAuthToken};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode as Code;
use sluicebox_actors::port::{LeaderEpoch, Offset, Offsets, Partition};

use super::context::Context;

/// A pointer from librdkafka, with the function that releases it.
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    /// # Safety
    /// `pointer` is null or the caller's to release, and `destroy` is what releases it.
    unsafe fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Result<Self, Code> {
        NonNull::new(pointer).map(|pointer| Self(pointer, destroy)).ok_or(Code::InvalidArgument)
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: promised to `new`.
        unsafe { self.1(self.get()) }
    }
}

/// # Safety
/// `start` is null, or points to `length` items that outlive `'a`.
unsafe fn items<'a, T>(start: *const T, length: usize) -> Option<&'a [T]> {
    // SAFETY: promised by the caller.
    (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, length) })
}

fn milliseconds(duration: Duration) -> c_int {
    duration.as_millis().try_into().unwrap_or(c_int::MAX)
}

/// Sets the SASL user and password for the client's later connections.
pub fn set_credentials(client: &Client<impl ClientContext>, user: &str, password: &str) {
    let (Ok(user), Ok(password)) = (CString::new(user), CString::new(password)) else { return };
    // SAFETY: the client is alive, and copies the strings. Any error is ours to release.
    unsafe {
        let error = sys::rd_kafka_sasl_set_credentials(client.native_ptr(), user.as_ptr(), password.as_ptr());
        drop(Owned::new(error, sys::rd_kafka_error_destroy));
    }
}

/// Sets the token for SASL OAUTHBEARER.
pub fn set_token(client: &Client<impl ClientContext>, token: &OAuthToken) -> Result<(), Code> {
    let text = |text: &str| CString::new(text).map_err(|_| Code::InvalidArgument);
    let (value, principal, mut reason) = (text(&token.token)?, text(&token.principal_name)?, [0; 256]);
    // SAFETY: the client is alive, and copies the strings. There are no extensions, and `reason` has the stated size.
    let code = unsafe {
        sys::rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            value.as_ptr(),
            token.lifetime_ms,
            principal.as_ptr(),
            ptr::null_mut(),
            0,
            reason.as_mut_ptr(),
            reason.len(),
        )
    };
    match code.into() {
        Code::NoError => Ok(()),
        code => Err(code),
    }
}

/// By default OpenSSL frees its tables at exit, under librdkafka's threads that are still using them.
pub fn keep_openssl_at_exit() {
    const OPENSSL_INIT_NO_ATEXIT: u64 = 0x0008_0000;
    unsafe extern "C" {
        fn OPENSSL_init_crypto(options: u64, settings: *const c_void) -> c_int;
    }
    static ONCE: Once = Once::new();
    // SAFETY: the function is thread-safe, and takes null for no settings.
    ONCE.call_once(|| _ = unsafe { OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, ptr::null()) });
}

pub struct Description {
    /// The topic's UUID folded in half. Zero from brokers that have no topic ids.
    pub id: u64,
    pub partitions: usize,
    pub leaderless: usize,
}

/// Asks `broker` about `topic`. Only its id tells a topic from an earlier one of the same name.
pub fn describe(
    client: &BaseConsumer<Context>,
    broker: i32,
    topic: &str,
    patience: Duration,
) -> Result<Description, Code> {
    let name = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
    let client = client.client().native_ptr();
    // SAFETY: the client is borrowed for the whole call, and the request copies its arguments. Everything read from
    // the result belongs to `event`, which lives to the end of the block. An answer that comes after its queue was
    // destroyed is dropped by librdkafka.
    unsafe {
        let queue = Owned::new(sys::rd_kafka_queue_new(client), sys::rd_kafka_queue_destroy)?;
        let names = sys::rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        let names = Owned::new(names, sys::rd_kafka_TopicCollection_destroy)?;
        let options =
            sys::rd_kafka_AdminOptions_new(client, sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        let options = Owned::new(options, sys::rd_kafka_AdminOptions_destroy)?;
        let mut reason = [0; 128];
        let timeout_ms = milliseconds(patience);
        sys::rd_kafka_AdminOptions_set_request_timeout(options.get(), timeout_ms, reason.as_mut_ptr(), reason.len());
        sys::rd_kafka_AdminOptions_set_broker(options.get(), broker, reason.as_mut_ptr(), reason.len());
        sys::rd_kafka_DescribeTopics(client, names.get(), options.get(), queue.get());

        let event = sys::rd_kafka_queue_poll(queue.get(), milliseconds(patience * 2));
        let event = Owned::new(event, sys::rd_kafka_event_destroy).map_err(|_| Code::OperationTimedOut)?;
        let result = match Code::from(sys::rd_kafka_event_error(event.get())) {
            Code::NoError => NonNull::new(sys::rd_kafka_event_DescribeTopics_result(event.get()).cast_mut()),
            code => return Err(code),
        };
        let mut count = 0;
        let topics = sys::rd_kafka_DescribeTopics_result_topics(result.ok_or(Code::BadMessage)?.as_ptr(), &mut count);
        let &topic = items(topics, count).and_then(<[_]>::first).ok_or(Code::UnknownTopic)?;
        let error = sys::rd_kafka_TopicDescription_error(topic);
        if !error.is_null() && Code::from(sys::rd_kafka_error_code(error)) != Code::NoError {
            return Err(sys::rd_kafka_error_code(error).into());
        }
        let id = sys::rd_kafka_TopicDescription_topic_id(topic);
        let id = sys::rd_kafka_Uuid_most_significant_bits(id) ^ sys::rd_kafka_Uuid_least_significant_bits(id);
        let partitions = sys::rd_kafka_TopicDescription_partitions(topic, &mut count);
        let partitions = items(partitions, count).unwrap_or_default();
        let leaderless = partitions.iter().filter(|&&info| sys::rd_kafka_TopicPartitionInfo_leader(info).is_null());
        Ok(Description { id: id.cast_unsigned(), partitions: count, leaderless: leaderless.count() })
    }
}

/// Partitions fetched into a queue of their own. Unlike `BaseConsumer::poll` this needs no consumer group, hands
/// over many messages in one call, and tells the offset at which a partition ends.
pub struct Fetch<'a> {
    topic: Owned<sys::rd_kafka_topic_t>,
    queue: Owned<sys::rd_kafka_queue_t>,
    started: BTreeSet<Partition>,
    name: CString,
    client: &'a BaseConsumer<Context>,
}

impl<'a> Fetch<'a> {
    pub fn start(client: &'a BaseConsumer<Context>, topic: &str, starts: &Offsets) -> Result<Self, Code> {
        let name = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
        let native = client.client().native_ptr();
        // SAFETY: the borrow keeps the client alive for as long as the topic handle and the queue.
        unsafe {
            let topic = sys::rd_kafka_topic_new(native, name.as_ptr(), ptr::null_mut());
            let topic = Owned::new(topic, sys::rd_kafka_topic_destroy)?;
            let queue = Owned::new(sys::rd_kafka_queue_new(native), sys::rd_kafka_queue_destroy)?;
            let mut fetch = Self { topic, queue, started: BTreeSet::new(), name, client };
            for (&partition, &offset) in starts {
                if sys::rd_kafka_consume_start_queue(fetch.topic.get(), partition.0, offset.0, fetch.queue.get()) != 0 {
                    return Err(sys::rd_kafka_last_error().into());
                }
                fetch.started.insert(partition);
            }
            Ok(fetch)
        }
    }

    pub fn stop(&mut self, partition: Partition) {
        if self.started.remove(&partition) {
            // SAFETY: the partition was started on this handle, and is stopped once.
            unsafe { sys::rd_kafka_consume_stop(self.topic.get(), partition.0) };
        }
    }

    /// Has the leaders confirm that these offsets follow records of these epochs, and fetches on from there.
    pub fn seek(&self, to: &BTreeMap<Partition, (Offset, LeaderEpoch)>, patience: Duration) -> Result<(), Code> {
        // SAFETY: each element is used before the next is added, which may move it. The list outlives the call.
        unsafe {
            let list =
                Owned::new(sys::rd_kafka_topic_partition_list_new(1), sys::rd_kafka_topic_partition_list_destroy)?;
            for (&partition, &(offset, epoch)) in to {
                let element = sys::rd_kafka_topic_partition_list_add(list.get(), self.name.as_ptr(), partition.0);
                (*element).offset = offset.0;
                sys::rd_kafka_topic_partition_set_leader_epoch(element, epoch);
            }
            let native = self.client.client().native_ptr();
            let error = sys::rd_kafka_seek_partitions(native, list.get(), milliseconds(patience));
            if let Ok(error) = Owned::new(error, sys::rd_kafka_error_destroy) {
                return Err(sys::rd_kafka_error_code(error.get()).into());
            }
            let elements = items((*list.get()).elems, to.len()).unwrap_or_default();
            elements
                .iter()
                .map(|element| Code::from(element.err))
                .find(|&code| code != Code::NoError)
                .map_or(Ok(()), Err)
        }
    }

    /// The leader epoch of the latest message that was taken from each of these partitions, where it has one.
    pub fn leader_epochs(&self, partitions: BTreeSet<Partition>) -> Vec<(Partition, LeaderEpoch)> {
        // SAFETY: the list is ours, has one element for each partition, and is read only while it lives.
        unsafe {
            let list = sys::rd_kafka_topic_partition_list_new(partitions.len() as c_int);
            let Ok(list) = Owned::new(list, sys::rd_kafka_topic_partition_list_destroy) else { return Vec::new() };
            for &partition in &partitions {
                sys::rd_kafka_topic_partition_list_add(list.get(), self.name.as_ptr(), partition.0);
            }
            sys::rd_kafka_position(self.client.client().native_ptr(), list.get());
            let elements = items((*list.get()).elems, partitions.len()).unwrap_or_default();
            let epochs =
                elements.iter().map(|it| (Partition(it.partition), sys::rd_kafka_topic_partition_get_leader_epoch(it)));
            epochs.filter(|&(_, epoch)| epoch >= 0).collect()
        }
    }

    /// Appends up to `most` messages. It waits out `patience` unless it gets all of them.
    pub fn take<'f>(&'f self, most: usize, patience: Duration, into: &mut Vec<Fetched<'f>>) {
        into.reserve(most);
        // SAFETY: there is room for `most` more items, and a `Fetched` is laid out as a message pointer. librdkafka
        // writes as many valid pointers as it reports, and each is ours to destroy.
        unsafe {
            let spare = into.spare_capacity_mut().as_mut_ptr().cast();
            let taken = sys::rd_kafka_consume_batch_queue(self.queue.get(), milliseconds(patience), spare, most);
            into.set_len(into.len() + usize::try_from(taken).unwrap_or(0));
        }
    }
}

impl Drop for Fetch<'_> {
    fn drop(&mut self) {
        while let Some(&partition) = self.started.first() {
            self.stop(partition);
        }
    }
}

/// A message, or news about a partition.
#[repr(transparent)]
pub struct Fetched<'f>(NonNull<sys::rd_kafka_message_t>, std::marker::PhantomData<&'f ()>);

impl Fetched<'_> {
    fn fields(&self) -> &sys::rd_kafka_message_t {
        // SAFETY: the message is valid until `self` is dropped.
        unsafe { self.0.as_ref() }
    }

    pub fn error(&self) -> Option<Code> {
        let error = self.fields().err;
        (error != sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR).then(|| error.into())
    }

    pub fn partition(&self) -> Partition {
        Partition(self.fields().partition)
    }

    pub fn offset(&self) -> Offset {
        Offset(self.fields().offset)
    }

    pub fn key(&self) -> Option<&[u8]> {
        // SAFETY: the message owns its key.
        unsafe { items(self.fields().key.cast(), self.fields().key_len) }
    }

    /// With an error, its description.
    pub fn payload(&self) -> Option<&[u8]> {
        // SAFETY: the message owns its payload.
        unsafe { items(self.fields().payload.cast(), self.fields().len) }
    }

    /// Negative if there is none.
    pub fn timestamp_ms(&self) -> i64 {
        // SAFETY: the message is valid, and the timestamp's type may be left unasked.
        unsafe { sys::rd_kafka_message_timestamp(self.0.as_ptr(), ptr::null_mut()) }
    }

    /// A null value is given as an empty one.
    pub fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut headers = ptr::null_mut();
        // SAFETY: the message is valid. Without headers the pointer stays null.
        unsafe { sys::rd_kafka_message_headers(self.0.as_ptr(), &mut headers) };
        (0..).map_while(move |index| {
            let (mut name, mut value, mut length) = (ptr::null(), ptr::null(), 0);
            // SAFETY: the message owns its headers, and a name that was found ends in a zero byte.
            unsafe {
                let found = !headers.is_null()
                    && sys::rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut length)
                        == sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR;
                found.then(|| (CStr::from_ptr(name).to_bytes(), items(value.cast(), length).unwrap_or_default()))
            }
        })
    }
}

impl Drop for Fetched<'_> {
    fn drop(&mut self) {
        // SAFETY: the message is ours, and its `Fetch` is still alive.
        unsafe { sys::rd_kafka_message_destroy(self.0.as_ptr()) }
    }
}
