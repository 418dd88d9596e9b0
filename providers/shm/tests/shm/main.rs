//! Two ends in one process, on memory from the heap.

mod conformance;
mod links;
mod order;
mod rig;
mod scribbling;
