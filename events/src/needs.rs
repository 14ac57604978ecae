//! What a sandbox needs of its worker beyond room. Workers say what they offer in labels.

use std::borrow::Cow;

use crate::{CHECKPOINTS_LABEL, Driver, IMAGES_LABEL, Labels, Network, OUTBOUND_LABEL, Pin, SandboxSpec};

/// Something that only some workers can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::exhaustive_enums)]
pub enum Ability {
    Driver(Driver),
    Images,
    Volumes,
    Outbound,
    Egress,
    Checkpoints,
    Process,
}

macro_rules! all_abilities {
    ($($driver:ident $folder:ident),*) => {
        pub const ALL: [Self; [$(Driver::$driver),*].len() + 6] =
            [$(Self::Driver(Driver::$driver),)* Self::Images, Self::Volumes, Self::Outbound, Self::Egress, Self::Checkpoints, Self::Process];
    };
}

impl Ability {
    crate::for_each_driver!(all_abilities);

    /// A worker that has the ability has this label, as `true`.
    pub fn label(self) -> Cow<'static, str> {
        match self {
            Self::Driver(driver) => driver.label().into(),
            Self::Images => IMAGES_LABEL.into(),
            Self::Volumes => crate::VOLUMES_LABEL.into(),
            Self::Outbound => OUTBOUND_LABEL.into(),
            Self::Egress => crate::EGRESS_LABEL.into(),
            Self::Checkpoints => CHECKPOINTS_LABEL.into(),
            Self::Process => crate::PROCESS_LABEL.into(),
        }
    }

    pub fn labels(abilities: impl IntoIterator<Item = Self>) -> Labels {
        Labels::new(abilities.into_iter().map(|ability| (ability.label(), "true")))
            .expect("they are few, and well-formed")
    }

    pub fn is_among(self, labels: &Labels) -> bool {
        labels.get(&self.label()) == Some("true")
    }

    /// Follows the word "can".
    pub fn describe(self) -> String {
        match self {
            Self::Driver(driver) => format!("run the driver {driver}"),
            Self::Images => "run images".to_owned(),
            Self::Volumes => "mount volumes".to_owned(),
            Self::Outbound => "give the network outbound".to_owned(),
            Self::Egress => "filter egress by host name".to_owned(),
            Self::Checkpoints => "restore memory".to_owned(),
            Self::Process => "set a sandbox's workdir and user".to_owned(),
        }
    }

    /// How a worker comes by it.
    pub fn fix(self) -> String {
        match self {
            Self::Driver(driver) => format!("start an agent with --driver {driver}"),
            Self::Volumes => "start an agent with --volumes DIR".to_owned(),
            Self::Images => "start an agent as root, with runc or runsc installed".to_owned(),
            Self::Egress => "upgrade an agent that gives the network outbound".to_owned(),
            Self::Process => "upgrade an agent".to_owned(),
            Self::Outbound | Self::Checkpoints => {
                "run `sandfleet doctor` on a worker to see what it lacks".to_owned()
            }
        }
    }
}

#[doc(hidden)]
impl Pin {
    pub fn needs(&self) -> impl Iterator<Item = Ability> + use<> {
        self.driver.map(Ability::Driver).into_iter().chain((!self.is_on_host).then_some(Ability::Images))
    }
}

#[doc(hidden)]
impl SandboxSpec {
    pub fn needs(&self) -> impl Iterator<Item = Ability> {
        let outbound = (self.network == Network::Outbound).then_some(Ability::Outbound);
        let names_hosts = self.egress.as_ref().is_some_and(|egress| egress.names_hosts());
        let outbound = outbound.into_iter().chain(names_hosts.then_some(Ability::Egress));
        let process = self.process.is_some().then_some(Ability::Process);
        let volumes = (!self.volumes.is_empty()).then_some(Ability::Volumes);
        self.pin.iter().flat_map(|pin| pin.needs()).chain(volumes).chain(outbound).chain(process)
    }
}
