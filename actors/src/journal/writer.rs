//! Group commit: one append is in flight, and whatever gathers meanwhile is the next frame.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use futures::future::{Either, select};
use sandfleet_events::agent::Order;
use sandfleet_events::frame::{Frame, Head};
use sandfleet_events::{Timestamp, WorkerId};
use sandfleet_model::deciders::{Batch, Effect, Outages};
use sandfleet_model::{Addressee, Position, View};
use tokio::sync::oneshot;

use super::backlog::{Backlog, Draft};
use super::log::{Log, LogError};
use super::outlet::Outlet;
use crate::clock::Clock;

pub(crate) struct Journal {
    view: Arc<View>,
    log: Arc<dyn Log>,
    outlet: Arc<dyn Outlet>,
    clock: Arc<dyn Clock>,
    depose: Option<oneshot::Sender<LogError>>,
    committed: Position,
    pub backlog: Rc<RefCell<Backlog>>,
    pub outages: Rc<Outages>,
}

impl Actor for Journal {
    type Context = Context<Self>;
}

/// The backlog is no longer empty.
pub(crate) struct Write;

impl actix::Message for Write {
    type Result = ();
}

impl Handler<Write> for Journal {
    type Result = ();

    fn handle(&mut self, _: Write, ctx: &mut Context<Self>) {
        // The other actors go first, so that a lone claim and its binding share one fsync.
        ctx.spawn(tokio::task::yield_now().into_actor(self).map(|(), journal, ctx| journal.write(ctx)));
    }
}

/// The leader has just confirmed its leadership.
pub(crate) struct Confirmed;

impl actix::Message for Confirmed {
    type Result = ();
}

impl Handler<Confirmed> for Journal {
    type Result = ();

    fn handle(&mut self, _: Confirmed, _: &mut Context<Self>) {
        self.outages.note_confirmed(self.clock.now());
    }
}

/// A batch from outside the actors' thread.
pub(crate) struct Submit(pub Batch);

impl actix::Message for Submit {
    type Result = ();
}

impl Handler<Submit> for Journal {
    type Result = ();

    fn handle(&mut self, Submit(batch): Submit, ctx: &mut Context<Self>) {
        if self.backlog.borrow_mut().add(batch) {
            ctx.notify(Write);
        }
    }
}

impl Journal {
    pub fn new(
        view: &Arc<View>,
        log: Arc<dyn Log>,
        outlet: &Arc<dyn Outlet>,
        clock: &Arc<dyn Clock>,
        depose: oneshot::Sender<LogError>,
        last_write: Timestamp,
    ) -> Self {
        Self {
            view: Arc::clone(view),
            log,
            outlet: Arc::clone(outlet),
            clock: Arc::clone(clock),
            depose: Some(depose),
            committed: view.position(),
            backlog: Rc::default(),
            outages: Rc::new(Outages::new(last_write, clock.now())),
        }
    }

    fn write(&mut self, ctx: &mut Context<Self>) {
        let Some(Draft { frame: builder, effects }) = self.backlog.borrow_mut().take() else { return };
        if builder.is_empty() {
            return self.prove_leadership(effects, ctx);
        }
        let Position { sequence, head, .. } = self.committed;
        let (frame, bytes) = builder.finish(&head, head.term, self.clock.now());
        let written = self.log.append(sequence, bytes).into_actor(self);
        ctx.spawn(
            written
                .map(move |last, journal, ctx| journal.go_on(last, sequence + 1, Some(frame), effects, ctx)),
        );
    }

    /// Effects with no event still show this leader's state, so they wait for proof that it leads. A frame is such
    /// a proof too, so none waits behind this one.
    fn prove_leadership(&mut self, effects: Vec<Effect>, ctx: &mut Context<Self>) {
        let proof = select(self.log.last_sequence(), self.backlog.borrow_mut().next_event());
        ctx.spawn(proof.into_actor(self).map(|first, journal, ctx| match first {
            Either::Left((last, _)) => journal.go_on(last, journal.committed.sequence, None, effects, ctx),
            Either::Right(_) => {
                journal.backlog.borrow_mut().put_back(effects);
                ctx.notify(Write);
            }
        }));
    }

    fn go_on(
        &mut self,
        last: Result<u64, LogError>,
        expected: u64,
        frame: Option<Frame>,
        effects: Vec<Effect>,
        ctx: &mut Context<Self>,
    ) {
        let outcome = last
            .and_then(|last| if last == expected { Ok(()) } else { Err(LogError::Fenced) })
            .and_then(|()| self.finish(expected, frame, effects, ctx));
        if let Err(error) = outcome {
            self.step_down(error, ctx);
        }
    }

    fn finish(
        &mut self,
        sequence: u64,
        frame: Option<Frame>,
        effects: Vec<Effect>,
        ctx: &mut Context<Self>,
    ) -> Result<(), LogError> {
        if let Some(frame) = &frame {
            self.committed = Position::after(sequence, Head::of(frame));
        }
        // The disk works on the next frame while this one is folded and answered.
        self.write(ctx);
        let frame = frame.map(Arc::new);
        if let Some(frame) = &frame {
            self.view
                .apply(sequence, Arc::clone(frame))
                .map_err(|error| LogError::Unavailable(error.to_string()))?;
        }
        let mut orders = OrderBundles::default();
        for effect in effects {
            match effect {
                Effect::Order(to, order) => orders.add(to, order),
                Effect::Run(run) => run(),
            }
        }
        if !orders.bundles.is_empty() {
            self.outlet.send_orders(orders.bundles);
        }
        if let Some(frame) = frame {
            self.outlet.note_committed(&frame);
        }
        Ok(())
    }

    fn step_down(&mut self, error: LogError, ctx: &mut Context<Self>) {
        self.backlog.borrow_mut().close();
        if let Some(depose) = self.depose.take() {
            let _ = depose.send(error);
        }
        ctx.terminate();
    }
}

/// Bundles each agent's orders into one message, and keeps their order.
#[derive(Default)]
struct OrderBundles {
    bundles: Vec<(Addressee, Vec<Order>)>,
    latest: HashMap<WorkerId, usize, foldhash::fast::RandomState>,
}

impl OrderBundles {
    fn add(&mut self, to: Addressee, order: Order) {
        match self.latest.get(&to.worker).map(|&position| &mut self.bundles[position]) {
            Some((addressee, orders)) if *addressee == to => orders.push(order),
            _ => {
                self.latest.insert(to.worker.clone(), self.bundles.len());
                self.bundles.push((to, vec![order]));
            }
        }
    }
}
