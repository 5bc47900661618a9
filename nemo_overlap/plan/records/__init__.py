"""The typed records of a job, a request and a plan. Each setting is declared here, once."""
