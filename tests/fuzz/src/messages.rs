//! What other programs write to a topic that is a source, and to a topic of requests.

use millrace_connector::LogEvent;
use millrace_kafka_source::Relay;
use millrace_model::{Position, request::Request};
use millrace_wire::Framer;

use crate::{APART, frames::read_back, pieces};

pub(crate) fn run(input: &[u8]) -> bool {
    let (mut relay, mut is_understood) = (Relay::new(Default::default(), None, 1), true);
    for (offset, message) in (0..).zip(pieces(input)) {
        if relay.take(offset, message, 0).is_err() {
            is_understood &= Request::parse(message).is_ok();
            relay.abandon();
        }
    }
    let mut framer = Framer::new(1, Position::default());
    relay.log.drain(&mut |event| match event {
        LogEvent::Begin(header) => framer.begin(header),
        LogEvent::Change(change) => framer.change(&change),
        LogEvent::Signal(signal) => framer.signal(&signal),
        LogEvent::Commit => framer.commit(),
        LogEvent::Abort => framer.abandon(),
        LogEvent::Progress(position) => framer.advance(position),
    });
    framer.flush();
    read_back(std::iter::from_fn(|| framer.take()));
    is_understood
}

pub(crate) fn examples() -> Vec<Vec<u8>> {
    let stream = [
        r#"{"type":"load","after_sequence":0,"table":"public.t","table_id":7,"primary_key":["id"],"columns":[{"name":"id","type":"integer","number":1},{"name":"a","type":"numeric(9,2)[]"},{"name":"z","type":"timestamp with time zone"},{"name":"y","type":"bytea"}],"changes":[{"op":"truncate","table":"public.t"}]}"#,
        r#"{"type":"transaction","sequence":1,"part":1,"last":false,"committed_at":"2026-12-25T09:30:00.123456Z","changes":[{"table":"public.t","op":"insert","key":{"id":7},"after":{"id":7,"a":[["1.50",null]],"z":"2026-12-25T09:30:00Z","y":"aGk="}}]}"#,
        r#"{"type":"transaction","sequence":1,"part":2,"changes":[{"table":"public.t","op":"update","key":{"id":7},"after":{"id":8},"unchanged":["a"]},{"op":"message","prefix":"p","content":"aGk=","encoding":"base64"}]}"#,
        r#"{"type":"transaction","sequence":2,"changes":[{"op":"schema","command":"ALTER TABLE","table":"public.u","former_name":"public.t","table_id":7,"columns":[{"name":"id","type":"bigint","fill":"1"}]},{"op":"schema","table":"public.u","dropped":true}]}"#,
        r#"{"type":"status","state":"lost","after_sequence":2}"#,
    ];
    let bare = r#"{"type":"transaction","sequence":1,"changes":[{"table":"orders","op":"insert","key":{"id":7},"after":{"id":7,"j":{"a":1}}},{"table":"orders","op":"delete","key":{"id":7}}]}"#;
    let request = r#"{"id":"r2","request":"load","tables":["public.*"],"keys":[{"id":7}],"where":"id > 1"}"#;
    vec![stream.map(str::as_bytes).join(&APART), bare.into(), request.into()]
}
