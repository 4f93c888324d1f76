//! Hands a Protobuf schema and its imports to the compiler, in a form that it takes.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost_reflect::prost::Message as _;
use prost_reflect::prost_types::field_descriptor_proto::Label;
use prost_reflect::prost_types::{DescriptorProto, FileDescriptorProto};
use prost_reflect::{DescriptorPool, DynamicMessage, FileDescriptor, Value};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use super::client::Sources;
use super::{Fault, proto_text};

const MAIN_FILE: &str = "sluicebox/main.proto";
/// `FeatureSet.FieldPresence.IMPLICIT`.
const IMPLICIT: i32 = 2;

/// Imports that serializers take for granted and never register, besides `google/protobuf/*`: each file's name without
/// `.proto`, and its declarations. Its directory is its package.
const BUILT_IN: &[(&str, &str)] = &[
    (
        "confluent/meta",
        r#"import "google/protobuf/descriptor.proto";
        message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; repeated Rule rules = 4; }"#,
    ),
    ("confluent/type/decimal", "message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }"),
    ("confluent/type/variant", "message Variant { bytes metadata = 1; bytes value = 2; }"),
    ("confluent/types/decimal", r#"import public "confluent/type/decimal.proto";"#),
    (
        "google/type/calendar_period",
        "enum CalendarPeriod { CALENDAR_PERIOD_UNSPECIFIED = 0; DAY = 1; WEEK = 2; FORTNIGHT = 3; MONTH = 4;
        QUARTER = 5; HALF = 6; YEAR = 7; }",
    ),
    (
        "google/type/color",
        r#"import "google/protobuf/wrappers.proto";
        message Color { float red = 1; float green = 2; float blue = 3; google.protobuf.FloatValue alpha = 4; }"#,
    ),
    ("google/type/date", "message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"),
    (
        "google/type/datetime",
        r#"import "google/protobuf/duration.proto";
        message DateTime { int32 year = 1; int32 month = 2; int32 day = 3; int32 hours = 4; int32 minutes = 5;
        int32 seconds = 6; int32 nanos = 7;
        oneof time_offset { google.protobuf.Duration utc_offset = 8; TimeZone time_zone = 9; } }
        message TimeZone { string id = 1; string version = 2; }"#,
    ),
    (
        "google/type/dayofweek",
        "enum DayOfWeek { DAY_OF_WEEK_UNSPECIFIED = 0; MONDAY = 1; TUESDAY = 2; WEDNESDAY = 3; THURSDAY = 4;
        FRIDAY = 5; SATURDAY = 6; SUNDAY = 7; }",
    ),
    ("google/type/decimal", "message Decimal { string value = 1; }"),
    (
        "google/type/expr",
        "message Expr { string expression = 1; string title = 2; string description = 3; string location = 4; }",
    ),
    ("google/type/fraction", "message Fraction { int64 numerator = 1; int64 denominator = 2; }"),
    (
        "google/type/interval",
        r#"import "google/protobuf/timestamp.proto";
        message Interval { google.protobuf.Timestamp start_time = 1; google.protobuf.Timestamp end_time = 2; }"#,
    ),
    ("google/type/latlng", "message LatLng { double latitude = 1; double longitude = 2; }"),
    ("google/type/localized_text", "message LocalizedText { string text = 1; string language_code = 2; }"),
    ("google/type/money", "message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }"),
    (
        "google/type/month",
        "enum Month { MONTH_UNSPECIFIED = 0; JANUARY = 1; FEBRUARY = 2; MARCH = 3; APRIL = 4; MAY = 5; JUNE = 6;
        JULY = 7; AUGUST = 8; SEPTEMBER = 9; OCTOBER = 10; NOVEMBER = 11; DECEMBER = 12; }",
    ),
    (
        "google/type/phone_number",
        "message PhoneNumber { message ShortCode { string region_code = 1; string number = 2; }
        oneof kind { string e164_number = 1; ShortCode short_code = 2; } string extension = 3; }",
    ),
    (
        "google/type/postal_address",
        "message PostalAddress { int32 revision = 1; string region_code = 2; string language_code = 3;
        string postal_code = 4; string sorting_code = 5; string administrative_area = 6; string locality = 7;
        string sublocality = 8; repeated string address_lines = 9; repeated string recipients = 10;
        string organization = 11; }",
    ),
    ("google/type/quaternion", "message Quaternion { double x = 1; double y = 2; double z = 3; double w = 4; }"),
    (
        "google/type/timeofday",
        "message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
];

/// The main file, with its imports resolved.
pub fn compile(sources: &Sources) -> Result<FileDescriptor, Fault> {
    let built_in = BUILT_IN.iter().map(|(name, text)| {
        let package = name.rsplit_once('/').unwrap_or_default().0.replace('/', ".");
        (format!("{name}.proto"), format!("syntax = \"proto3\"; package {package}; {text}"))
    });
    let registered = sources.references.iter().cloned().chain([(MAIN_FILE.into(), sources.main.clone())]);
    let mut files = ChainFileResolver::new();
    files.add(GoogleFileResolver::new());
    files.add(Files(built_in.chain(registered).collect()));
    let mut compiler = protox::Compiler::with_file_resolver(files);
    let pool = compiler.open_file(MAIN_FILE).map_err(|error| error.to_string())?.descriptor_pool();
    pool.get_file_by_name(MAIN_FILE).ok_or_else(|| "it has no file".into())
}

struct Files(HashMap<String, String>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let text = self.0.get(name).ok_or_else(|| protox::Error::file_not_found(name))?;
        // Python's and .NET's serializers register a descriptor in base64, and some registries return it as it came.
        let Ok(bytes) = BASE64_STANDARD.decode(text) else { return File::from_source(name, &proto_text::reduce(text)) };
        let mut file = FileDescriptorProto::decode(&bytes[..]).map_err(protox::Error::new)?;
        if file.syntax() == "editions" {
            // The typed descriptor predates editions, so their features are read from a dynamic copy.
            let kind = DescriptorPool::global().get_message_by_name("google.protobuf.FileDescriptorProto");
            let whole =
                DynamicMessage::decode(kind.expect("it is built in"), &bytes[..]).map_err(protox::Error::new)?;
            let is_explicit = has_explicit_presence(&whole).unwrap_or(true);
            for (message, whole) in file.message_type.iter_mut().zip(children(&whole, "message_type")) {
                lower_to_proto2(message, &whole, is_explicit);
            }
            file.syntax = Some("proto2".into());
        }
        Ok(File::from_file_descriptor_proto(FileDescriptorProto { name: Some(name.into()), ..file }))
    }
}

/// Makes the fields with implicit presence `required`, as [`proto_text`] does.
fn lower_to_proto2(message: &mut DescriptorProto, whole: &DynamicMessage, by_default: bool) {
    for (field, whole) in message.field.iter_mut().zip(children(whole, "field")) {
        let is_plain = field.label() == Label::Optional && field.oneof_index.is_none();
        if is_plain && !has_explicit_presence(&whole).unwrap_or(by_default) {
            field.set_label(Label::Required);
        }
    }
    for (nested, whole) in message.nested_type.iter_mut().zip(children(whole, "nested_type")) {
        lower_to_proto2(nested, &whole, by_default);
    }
}

fn children(parent: &DynamicMessage, name: &str) -> Vec<DynamicMessage> {
    let list = parent.get_field_by_name(name);
    list.iter().flat_map(|list| list.as_list()).flatten().filter_map(Value::as_message).cloned().collect()
}

/// What a file or a field says itself, if anything.
fn has_explicit_presence(element: &DynamicMessage) -> Option<bool> {
    let options = element.get_field_by_name("options")?;
    let features = options.as_message()?.get_field_by_name("features")?;
    let presence = features.as_message()?.get_field_by_name("field_presence")?.as_enum_number()?;
    (presence != 0).then_some(presence != IMPLICIT)
}
