<JobTemplate Name="Cleanup">
  <TemplateItem PropertyName="ActivationFilters" Default="" ValueRange="cleanup" />
</JobTemplate>
