//! Processes, terminals and files in a real sandbox, through the guest's protocol.
