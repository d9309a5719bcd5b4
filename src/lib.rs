//! The `maglev` load balancer.
