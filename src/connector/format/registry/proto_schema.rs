//! A Protobuf schema, compiled and laid out for decoding.

use std::collections::{BTreeMap, HashMap};

use prost_reflect::{Cardinality, FieldDescriptor, Kind, MessageDescriptor};

use super::client::Sources;
use super::transcode::{Input, label};
use super::{Fault, proto_files};

/// Messages refer to each other by their index in `messages`.
#[derive(Default)]
pub struct Plan {
    pub messages: Vec<Layout>,
    /// Those declared at the top of the main file.
    top: Vec<usize>,
    indexes: HashMap<String, usize>,
    /// The text says `map<K, V>`, where a descriptor, and the text of older registries, declares an entry message.
    implies_entries: bool,
}

#[derive(Default)]
pub struct Layout {
    pub form: Form,
    /// By rising number.
    pub fields: Vec<Field>,
    nested: Vec<usize>,
}

/// How a message is shown.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Form {
    #[default]
    Object,
    /// As its one field.
    Wrapper,
    /// As whichever field is set.
    Choice,
    Timestamp,
    Duration,
    Date,
    TimeOfDay,
    /// With the numbers of its two fields.
    Decimal {
        unscaled: u32,
        scale: u32,
    },
}

pub struct Field {
    pub number: u32,
    pub label: Box<[u8]>,
    pub holds: Holds,
    pub count: Count,
    /// Which `oneof` of its message it is in.
    pub oneof: Option<i32>,
}

pub enum Holds {
    Message(usize),
    Enum(BTreeMap<i32, String>),
    Null,
    Scalar(Kind),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Count {
    /// Zero when it is not on the wire.
    One,
    /// Absent when it is not on the wire.
    Optional,
    List,
    Map,
}

impl Plan {
    pub fn compile(sources: &Sources) -> Result<Self, Fault> {
        let file = proto_files::compile(sources)?;
        let mut plan = Self { implies_entries: sources.main.contains("map<"), ..Self::default() };
        for message in file.messages() {
            let index = plan.add(&message);
            plan.top.push(index);
        }
        Ok(plan)
    }

    /// Reads the path to a message: a count, then that many indexes of declarations. No index means the first.
    pub fn find(&self, path: &mut Input<'_>) -> Result<usize, Fault> {
        let (mut declared, mut found) = (&self.top, self.top.first());
        for _ in 0..path.zigzag()? {
            found = usize::try_from(path.zigzag()?).ok().and_then(|index| declared.get(index));
            let Some(&message) = found else { break };
            declared = &self.messages[message].nested;
        }
        found.copied().ok_or_else(|| "it names a message that the schema does not have".into())
    }

    fn add(&mut self, message: &MessageDescriptor) -> usize {
        if let Some(&index) = self.indexes.get(message.full_name()) {
            return index;
        }
        let index = self.messages.len();
        self.indexes.insert(message.full_name().into(), index);
        self.messages.push(Layout::default());
        let mut fields: Vec<_> = message.fields().map(|field| self.field(&field)).collect();
        fields.sort_by_key(|field| field.number);
        // Java's serializer counts the messages that the text declares. Others count implied entries too, which shows
        // only where an index is too high to be Java's.
        let declared = message.child_messages().filter(|child| !(self.implies_entries && child.is_map_entry()));
        let mut nested: Vec<_> = declared.collect();
        nested.extend(message.child_messages().skip(nested.len()));
        let nested = nested.iter().map(|child| self.add(child)).collect();
        self.messages[index] = Layout { form: form_of(message), fields, nested };
        index
    }

    fn field(&mut self, field: &FieldDescriptor) -> Field {
        let holds = match field.kind() {
            Kind::Message(message) => Holds::Message(self.add(&message)),
            Kind::Enum(names) if names.full_name() == "google.protobuf.NullValue" => Holds::Null,
            // Of two names for one number, the first is kept.
            Kind::Enum(names) => {
                let declared = names.enum_descriptor_proto().value.iter().rev();
                Holds::Enum(declared.map(|value| (value.number(), value.name().into())).collect())
            }
            scalar => Holds::Scalar(scalar),
        };
        let count = match field {
            field if field.is_map() => Count::Map,
            field if field.is_list() => Count::List,
            field if field.cardinality() == Cardinality::Required && !matches!(holds, Holds::Message(_)) => Count::One,
            field if field.supports_presence() => Count::Optional,
            _ => Count::One,
        };
        let oneof = field.field_descriptor_proto().oneof_index;
        Field { number: field.number(), label: label(field.name()), holds, count, oneof }
    }
}

fn form_of(message: &MessageDescriptor) -> Form {
    // Only Google's own files can have these names. A look-alike could contain itself, and so never end.
    let file = message.parent_file();
    match (message.package_name(), message.name()) {
        (_, "Value") if file.name() == "google/protobuf/struct.proto" => Form::Choice,
        _ if ["google/protobuf/struct.proto", "google/protobuf/wrappers.proto"].contains(&file.name()) => Form::Wrapper,
        ("google.protobuf", "Timestamp") => Form::Timestamp,
        ("google.protobuf", "Duration") => Form::Duration,
        ("google.type", "Date") => Form::Date,
        ("google.type", "TimeOfDay") => Form::TimeOfDay,
        ("confluent.type", "Decimal") => Form::Decimal { unscaled: 1, scale: 3 },
        // Debezium's, which Confluent's converter declares inside the message that uses it.
        (_, "VariableScaleDecimal") => Form::Decimal { unscaled: 2, scale: 1 },
        _ => Form::Object,
    }
}
