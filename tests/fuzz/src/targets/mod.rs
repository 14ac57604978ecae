mod audit;
mod checkpoints;
mod clouds;
mod file_server;
mod frames;
mod guest;
mod images;
mod kubernetes_pods;
mod kubernetes_requests;
mod machines;
mod messages;
mod packets;
mod proxy;
mod traces;
mod tunnel;

use crate::Target;

pub const TARGETS: [Target; 21] = [
    Target { name: "pod", run: kubernetes_pods::run, seeds: kubernetes_pods::seeds, mutations: 3000 },
    Target {
        name: "kubernetes",
        run: kubernetes_requests::run,
        seeds: kubernetes_requests::seeds,
        mutations: 3000,
    },
    Target { name: "frame", run: frames::frame, seeds: frames::frames, mutations: 3000 },
    Target { name: "packing", run: frames::packing, seeds: frames::packed_frames, mutations: 2000 },
    Target { name: "events", run: frames::body, seeds: frames::bodies, mutations: 5000 },
    Target { name: "snapshot", run: images::whole, seeds: images::wholes, mutations: 1000 },
    Target { name: "restore", run: images::part, seeds: images::parts, mutations: 3000 },
    Target { name: "message", run: messages::read, seeds: messages::seeds, mutations: 20_000 },
    Target { name: "intake", run: messages::act, seeds: messages::seeds_to_act_on, mutations: 3000 },
    Target { name: "tunnel", run: tunnel::run, seeds: tunnel::seeds, mutations: 3000 },
    Target { name: "guest", run: guest::run, seeds: guest::seeds, mutations: 3000 },
    Target { name: "trace", run: traces::run, seeds: traces::seeds, mutations: 1000 },
    Target { name: "export", run: audit::import, seeds: audit::exports, mutations: 2000 },
    Target { name: "packet", run: packets::run, seeds: packets::seeds, mutations: 5000 },
    Target { name: "dns", run: proxy::dns, seeds: proxy::dns_messages, mutations: 5000 },
    Target { name: "opening", run: proxy::opening, seeds: proxy::openings, mutations: 1000 },
    Target { name: "mask", run: proxy::mask, seeds: proxy::responses, mutations: 2000 },
    Target { name: "cloud", run: clouds::run, seeds: clouds::answers, mutations: 2000 },
    Target { name: "migration", run: machines::run, seeds: machines::seeds, mutations: 300 },
    Target { name: "files", run: file_server::run, seeds: file_server::seeds, mutations: 5000 },
    Target { name: "manifest", run: checkpoints::run, seeds: checkpoints::seeds, mutations: 2000 },
];
