//! What immring asks of a NIC, and how it copes with one, seen through the shim.

/// Makes tests of each `fn(&Shim, &Site)`: on the model with both its providers, and on rxe.
macro_rules! on_nics {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use immring::Provider;
            use immring_quirks::Shim;

            use crate::site::Site;

            mod on_model {
                use super::*;

                #[test]
                #[ignore = "needs the model: run `cargo xtask test`"]
                fn both_providers() {
                    for provider in [Provider::AUTO, Provider::VERBS] {
                        super::super::$scenario(&Shim::take(), &Site::model(provider));
                    }
                }
            }

            mod in_guest {
                use super::*;

                #[test]
                #[ignore = "needs rxe: run `cargo xtask test`"]
                fn rxe() {
                    super::super::$scenario(&Shim::take(), &Site::rxe());
                }
            }
        }
    )*};
}

mod connection_manager;
mod events;
mod fabric;
mod firmware;
mod removal;
mod requests;
mod site;
mod slow_commands;
mod spare;
mod vendors;
