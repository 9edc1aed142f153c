"""The nearkin server. Its public interface is the ``nearkin`` package and the protos."""
