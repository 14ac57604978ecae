//! An audit's export, and the questions that are put to a log.

use std::io::sink;

use sandfleet_events::frame::Frame;
use sandfleet_events::{SandboxKey, Timestamp};
use sandfleet_model::View;
use sandfleet_replay::audit::{
    Entry, Explainer, Exporter, Importer, Reader, Subject, TraceWriter, UsageMeter, Verifier,
};

use crate::bounded;
use crate::history::{every_event, frame_after, present, typed};

fn export(base: Option<&View>, frame: &Frame, bytes: &[u8]) -> Vec<u8> {
    let mut text = Vec::new();
    let mut exporter = Exporter::new(&mut text);
    base.into_iter().for_each(|view| exporter.begin(view.snapshot()).expect("an image can be exported"));
    exporter.take(frame.clone(), bytes).expect("a frame can be exported");
    exporter.finish().expect("a Vec takes any write");
    text
}

pub(super) fn exports() -> Vec<Vec<u8>> {
    let (head, empty) = (present().position().head, View::default());
    let one = |(number, events): (usize, &[_])| {
        let (frame, bytes) = frame_after(&head, events.to_vec());
        export((number % 8 == 0).then_some(&empty), &frame, &bytes)
    };
    every_event().chunks(2).enumerate().map(one).collect()
}

pub(super) fn import(input: &[u8]) -> bool {
    let mut importer = Importer::new(input);
    loop {
        match bounded(input, || importer.next_entry()) {
            Ok(Some(_)) => {}
            outcome => return outcome.is_ok(),
        }
    }
}

pub(super) fn survives_export(frame: &Frame, bytes: &[u8]) {
    if frame.events.is_empty() {
        return;
    }
    let entry = Importer::new(&export(None, frame, bytes)[..]).next_entry().expect("an export can be read");
    assert!(matches!(entry, Some(Entry::Frame(again, _)) if again.hash == frame.hash));
}

/// A reader may refuse, but not panic.
pub(super) fn question(base: &View, frame: &Frame, bytes: &[u8]) {
    fn after<R: Reader>(mut reader: R, (base, frame, bytes): (&View, &Frame, &[u8])) -> Option<R> {
        reader.begin(base.snapshot()).and_then(|()| reader.take(frame.clone(), bytes)).ok().map(|()| reader)
    }
    let log = (base, frame, bytes);
    after(Verifier::default(), log).map(Verifier::finish);
    after(UsageMeter::new(Timestamp::MIN..Timestamp::MAX, Default::default()), log)
        .map(|meter| meter.by_tenant(None));
    after(TraceWriter::new(sink(), None).expect("a sink takes any write"), log).map(TraceWriter::finish);
    let sandbox = SandboxKey { tenant: Default::default(), id: typed("s1".into()) };
    let decision = Subject::Decision(None, frame.first_index);
    for subject in [Subject::Sandbox(sandbox), Subject::Worker(typed("w1".into())), decision] {
        after(Explainer::new(subject), log).map(Explainer::finish);
    }
}
