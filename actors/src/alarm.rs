//! The one timer that an actor has.

use actix::{Actor, ActorContext, AsyncContext, Context, SpawnHandle};
use sandfleet_events::Timestamp;

#[derive(Default)]
pub(crate) struct Alarm(Option<(Timestamp, SpawnHandle)>);

pub(crate) trait Sleeper: Actor<Context = Context<Self>> {
    fn alarm(&mut self) -> &mut Alarm;

    /// May come early, so it checks what is due and sets the alarm again.
    fn wake(&mut self, due: Timestamp, ctx: &mut Context<Self>);

    /// actix also starts an actor that is thrown away before its first turn, when no timer can be set.
    fn begin(&mut self, ctx: &mut Context<Self>, first_step: impl FnOnce(&mut Self, &mut Context<Self>)) {
        if !ctx.state().stopping() {
            first_step(self, ctx);
        }
    }

    /// An earlier alarm is left as it is: waking for nothing is cheaper than moving a timer often.
    /// With no alarm and no address left, an actor stops once its mailbox is empty.
    fn wake_by(&mut self, due: Option<Timestamp>, now: Timestamp, ctx: &mut Context<Self>) {
        if let Some((armed, handle)) = self.alarm().0 {
            if due.is_some_and(|due| armed <= due) {
                return;
            }
            ctx.cancel_future(handle);
        }
        self.alarm().0 = due.map(|due| {
            let ring = move |actor: &mut Self, ctx: &mut Context<Self>| {
                actor.alarm().0 = None;
                actor.wake(due.max(now), ctx);
            };
            (due, ctx.run_later(due.since(now), ring))
        });
    }
}
