//! What can go wrong, and how each ends.

use std::{process::Command, thread::sleep, time::Duration};

use millrace_rig::{output, until};

use super::{
    bank,
    world::{DATA_SERVICES, World},
};

const TARGET: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    KillService,
    KillControl,
    KillEmbedded,
    FreezeService,
    CutConnections,
    BlackHole,
    LostCommitReply,
    SilentCommit,
    CrashSource,
    CrashTarget,
    CrashStore,
    CrashBroker,
    FreezeBroker,
    /// Capture dies with frames that no broker has taken.
    StallQueue,
    FullDisk,
}

/// `pick` chooses the victim.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub kind: Kind,
    pub pick: usize,
}

impl Kind {
    pub(crate) const ALL: [Kind; 15] = {
        use Kind::*;
        [
            KillService,
            KillControl,
            KillEmbedded,
            FreezeService,
            CutConnections,
            BlackHole,
            LostCommitReply,
            SilentCommit,
            CrashSource,
            CrashTarget,
            CrashStore,
            CrashBroker,
            FreezeBroker,
            StallQueue,
            FullDisk,
        ]
    };

    /// Whether the two can strike at once. A cluster of three survives the loss of one.
    pub(crate) fn goes_with(self, other: Kind) -> bool {
        use Kind::*;
        let groups = [
            &[CrashBroker, FreezeBroker, StallQueue][..],
            &[KillService, FreezeService, StallQueue],
            &[KillEmbedded, FullDisk],
        ];
        self != other && !groups.iter().any(|group| group.contains(&self) && group.contains(&other))
    }

    /// A frozen process must outlast its lease, and a frozen broker its session.
    pub(crate) fn shortest(self) -> Duration {
        Duration::from_secs(if matches!(self, Kind::FreezeService | Kind::FreezeBroker) { 7 } else { 0 })
    }
}

/// With a limit of 0, the kernel refuses each of its writes to a file.
fn limit_files(world: &World, bytes: &str) {
    let pid = world.embedded.pid("control").unwrap().to_string();
    output(Command::new("prlimit").args(["--pid", &pid, &format!("--fsize={bytes}:")]));
}

impl Fault {
    /// The victim, and the other instance of its service.
    fn instances(self) -> [String; 2] {
        [0, 1].map(|other| format!("{}{}", DATA_SERVICES[self.pick % 3], (self.pick / 3 + other) % 2))
    }

    fn site(self) -> usize {
        [Kind::CrashSource, Kind::CrashTarget, Kind::CrashStore]
            .iter()
            .position(|kind| *kind == self.kind)
            .unwrap_or(self.pick % 3)
    }

    /// Those that need a working stream to strike at all come first in their round.
    pub(crate) fn needs_commits(self) -> bool {
        matches!(self.kind, Kind::LostCommitReply | Kind::SilentCommit)
    }

    pub(crate) fn strike(self, world: &mut World) {
        let ([victim, other], site, broker) =
            (self.instances(), &world.sites[self.site()], &world.brokers[self.pick % 3].0);
        match self.kind {
            Kind::KillService | Kind::FreezeService => {
                // So that the victim holds the leases.
                world.shared.kill(&other);
                sleep(Duration::from_millis(700));
                world.shared.restart(&other);
                if self.kind == Kind::KillService {
                    world.shared.kill(&victim)
                } else {
                    world.shared.process(&victim).signal("STOP")
                }
            }
            Kind::KillControl => world.shared.kill("control"),
            Kind::KillEmbedded => world.embedded.kill("control"),
            Kind::CutConnections => site.way.cut(),
            Kind::BlackHole => site.way.black_hole(),
            Kind::LostCommitReply | Kind::SilentCommit => {
                let way = &world.sites[TARGET].way;
                way.lose_commit_reply(self.kind == Kind::LostCommitReply);
                until("a reply has been lost", || way.has_lost_the_reply());
            }
            Kind::CrashSource | Kind::CrashTarget | Kind::CrashStore => site.server.0.crash(),
            Kind::CrashBroker => broker.crash(),
            Kind::FreezeBroker => broker.signal("STOP"),
            Kind::StallQueue => {
                for broker in &world.brokers {
                    broker.0.signal("STOP");
                }
                sleep(Duration::from_millis(2500));
                for name in ["capture0", "capture1"] {
                    world.shared.restart(name);
                }
                for broker in &world.brokers {
                    broker.0.signal("CONT");
                }
            }
            Kind::FullDisk => limit_files(world, "0"),
        }
    }

    pub(crate) fn end(self, world: &mut World) {
        let ([victim, _], site, broker) =
            (self.instances(), &world.sites[self.site()], &world.brokers[self.pick % 3].0);
        match self.kind {
            Kind::KillService => world.shared.restart(&victim),
            Kind::FreezeService => world.shared.process(&victim).signal("CONT"),
            Kind::KillControl => world.shared.restart("control"),
            Kind::KillEmbedded => world.embedded.restart("control"),
            Kind::BlackHole => site.way.restore(),
            Kind::CrashSource | Kind::CrashTarget | Kind::CrashStore => site.server.0.restart(),
            Kind::CrashBroker => broker.restart(),
            Kind::FreezeBroker => broker.signal("CONT"),
            Kind::FullDisk => limit_files(world, "unlimited"),
            Kind::CutConnections | Kind::LostCommitReply | Kind::SilentCommit | Kind::StallQueue => {}
        }
        if self.kind == Kind::CrashSource {
            world.transfers = Some(bank::start_transfers(&world.bank));
        }
    }
}
